"""What a verification found."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

ProblemKind = Literal[
    "event", "signature", "key", "checkpoint", "witness", "blob", "fingerprint", "erasure", "projection", "storage"
]
MAX_PROBLEMS = 1000
REBUILD_ADVICE = "; `nodeledger rebuild` mends that"
ALWAYS_UNPROVED = "That what was recorded is true, or that everything that happened was recorded."


@dataclass(frozen=True)
class Problem:
    """One fault that a verification found."""

    kind: ProblemKind
    message: str
    event: int | None = None
    """The index in the log of the event at fault, or of the first one that may be."""
    task: str | None = None

    def __str__(self) -> str:
        where = [f"event {self.event}"] * (self.event is not None) + [f"task {self.task}"] * (self.task is not None)
        return f"{', '.join(where)}: {self.message}" if where else self.message


@dataclass(frozen=True)
class Vouched:
    """A witness's cosignature that the log bears out."""

    witness: str
    """Its key."""
    events: int
    """It covers the first so many."""
    time: datetime
    trusted: bool
    """Whether the verifier gave this key. If not, it came with the log, and proves nothing."""


@dataclass
class VerifyReport:
    """What a verification proved, what it could not, and the problems that it found."""

    ok: bool = True
    events: int = 0
    blobs: int = 0
    erased: int = 0
    """Events of which only the hash remains."""
    problems: list[Problem] = field(default_factory=list)
    more_problems: int = 0
    """How many were found beyond those listed."""
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Things an auditor should know that are not faults, such as an adoption."""
    key: str | None = None
    checkpoint: str | None = None
    witnessed: list[Vouched] = field(default_factory=list)

    def add(self, kind: ProblemKind, message: str, event: int | None = None, task: str | None = None) -> None:
        """Note a problem."""
        self.ok = False
        if len(self.problems) < MAX_PROBLEMS or not self.found(kind):  # What is proved depends on the kinds.
            self.problems.append(Problem(kind, message, event, task))
        else:
            self.more_problems += 1

    def found(self, *kinds: ProblemKind) -> bool:
        """Say whether there is a problem of any of these kinds."""
        return any(problem.kind in kinds for problem in self.problems)

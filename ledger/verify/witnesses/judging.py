"""What cosignatures prove of a log."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ledger.errors import IntegrityError, InvalidInputError, UnavailableError
from ledger.log.cosignatures import Cosigned, WitnessKey, open_cosigned, origin_hash, witness_key
from ledger.log.keys import DeclaredKey, key_at
from ledger.times import moment
from ledger.verify.report import VerifyReport, Vouched
from ledger.verify.witnesses.http import request, witness_url

Witnesses = str | Sequence[str]
"""One or more witnesses that the verifier trusts. Each is `VKEY`, `VKEY@URL` or `VKEY@offline`."""
_OFFLINE = "offline"


class WitnessCheck:
    """Gathers cosignatures from the ledger or bundle and from the witnesses, and then judges the log by them."""

    def __init__(self, trusted: Witnesses) -> None:
        self.trusted = dict(map(_key_and_url, [trusted] if isinstance(trusted, str) else trusted))
        self._cosigned: list[Cosigned] = []
        self.problems: list[str] = []
        self._unproved: list[str] = []

    @property
    def sizes(self) -> set[int]:
        """The sizes at which `judge` needs the log's root."""
        return {cosigned.checkpoint.size for cosigned in self._cosigned}

    def take(self, notes: Mapping[str, str]) -> None:
        """Add the stored notes, by witness key."""
        for key, note in notes.items():
            try:
                self._cosigned.append(open_cosigned(note, witness_key(key)))
            except (IntegrityError, InvalidInputError) as error:
                self.problems.append(f"a stored cosignature is damaged: {error}")

    async def ask(self, origins: Collection[str], urls: Mapping[str, str | None]) -> None:
        """Ask each trusted witness for its newest checkpoint: whoever rewrote the log could have kept an older one.

        `urls` are the ledger's own, for the witnesses that the verifier gave none for.
        """
        for key, given in self.trusted.items():
            unproved = f"That the witness {key.name} has seen no later checkpoint"
            if given == _OFFLINE:
                self._unproved.append(f"{unproved}: it was not asked.")
                continue
            try:
                if not (url := given or urls.get(str(key))):
                    raise UnavailableError("no cosigned part of the log has its URL")
                answers = [await request(url, f"{origin_hash(origin)}/checkpoint") for origin in origins]
                failed = [status for status, _ in answers if status not in (200, 404)]
                if failed or all(status == 404 for status, _ in answers):
                    raise UnavailableError(f"it answered {failed[0] if failed else 404}")
                self._cosigned += [open_cosigned(text, key) for status, text in answers if status == 200]
                if not given:
                    self._unproved.append(f"{unproved}, unless {url} is its own URL: that came with the log.")
            except (UnavailableError, IntegrityError) as error:
                self.problems.append(
                    f"the witness {key.name} did not give its newest checkpoint, so later events may have been "
                    f"rewritten or cut: {error}. Give its key as VKEY@URL, or as VKEY@{_OFFLINE} not to ask it"
                )

    def judge(self, report: VerifyReport, chain: Sequence[DeclaredKey], roots: Mapping[int, bytes], size: int) -> int:
        """Return how many of the log's `size` events a trusted witness vouches for."""
        for problem in self.problems:
            report.add("witness", problem)
        for key in dict.fromkeys([*self.trusted, *(cosigned.witness for cosigned in self._cosigned)]):
            own = {cosigned.checkpoint: cosigned for cosigned in sorted(self._of(key), key=lambda each: each.time)}
            if not own:
                message = f"the witness {key.name} has cosigned nothing of this log, as far as can be seen"
                report.add("witness", f"{message}: it was never sent a checkpoint, or the log was rewritten")
            elif newest := _newest_if_all_hold(report, list(own.values()), chain, roots, size):
                self._vouch(report, newest, size)
        report.not_proved += self._unproved
        return max((vouched.events for vouched in report.witnessed if vouched.trusted), default=0)

    def _of(self, key: WitnessKey) -> list[Cosigned]:
        return [cosigned for cosigned in self._cosigned if cosigned.witness == key]

    def _vouch(self, report: VerifyReport, cosigned: Cosigned, size: int) -> None:
        key, events = cosigned.witness, cosigned.checkpoint.size
        report.witnessed.append(Vouched(str(key), events, moment(cosigned.time * 1_000_000), key in self.trusted))
        claim = f"The witness {key.name} vouches for the log up to event {events - 1}, as of {_when(cosigned)}."
        if key not in self.trusted:
            report.notes.append(f"{claim} Its key came with the log: pass one that you trust with --witness.")
            return
        report.proved.append(claim)
        if events < size:
            report.not_proved.append(f"That the witness {key.name} saw events {events} to {size - 1}.")


def _newest_if_all_hold(
    report: VerifyReport, own: list[Cosigned], chain: Sequence[DeclaredKey], roots: Mapping[int, bytes], size: int
) -> Cosigned | None:
    """Hold the log to each checkpoint that one witness cosigned, and report those that it does not extend."""

    def holds(cosigned: Cosigned) -> bool:
        origin, events, root = cosigned.checkpoint
        # Without the origin, a rewritten tree could be cosigned as the first checkpoint of some other log.
        return events > 0 and roots.get(events) == root and key_at(chain, events).name == origin

    newest = max(filter(holds, own), key=lambda cosigned: cosigned.checkpoint.size, default=None)
    origins = [declared.key.name for declared in chain]
    # An adoption gives up what came later under the old origin. A witness that cosigns the new one has accepted that.
    given_up = origins[: origins.index(newest.checkpoint.origin)] if newest else []
    is_contradicted = False
    for cosigned in own:
        origin, events, _ = cosigned.checkpoint
        saw = f"the witness {cosigned.witness.name} had seen {events} events as of {_when(cosigned)}"
        if holds(cosigned):
            continue
        if origin in given_up:
            report.notes.append(f"Of {origin}, {saw}. The adoption left some of them behind.")
            continue
        is_contradicted = True
        if events > size:
            report.add("witness", f"{saw}, and the log has {size}: it was cut or rewritten, or is an older copy")
        elif events in roots or report.ok:  # Damage can have kept the root from being computed.
            report.add("witness", f"{saw}, and they are not this log's: it was rewritten")
    return None if is_contradicted else newest


def _key_and_url(text: str) -> tuple[WitnessKey, str | None]:
    with suppress(InvalidInputError):
        return witness_key(text), None
    if text.endswith(f"@{_OFFLINE}"):
        return witness_key(text.rpartition("@")[0].strip()), _OFFLINE
    key, _, rest = text.rpartition("@http")
    return witness_key(key.strip()), witness_url(f"http{rest}".strip())


def _when(cosigned: Cosigned) -> str:
    return f"{moment(cosigned.time * 1_000_000):%Y-%m-%d %H:%M:%S} UTC"

"""The blocking API: the same methods, waited for on a background loop."""

import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

from ledger.api.access import BlockingAccessMethods
from ledger.api.formats import BlockingFormatMethods
from ledger.api.investigation import BlockingInvestigationMethods
from ledger.api.ledger import Ledger
from ledger.api.log import BlockingLogMethods
from ledger.api.maintenance import BlockingUpkeepMethods
from ledger.api.tasks import BlockingTaskMethods
from ledger.api.trace import Trace
from ledger.api.transfer import BlockingTransferMethods
from ledger.api.verification import BlockingVerificationMethods
from ledger.bridge import run_blocking
from ledger.errors import TraceNotInitializedError
from ledger.files.methods import BlockingFileMethods
from ledger.log.locations import Url, resolve_url
from ledger.tasks.history import BlockingHistoryMethods
from ledger.tasks.nodes import BlockingNodeMethods
from ledger.tasks.queries import BlockingQueryMethods
from ledger.tasks.state import BlockingStateMethods
from ledger.values import MaskingRules

_shared: weakref.WeakValueDictionary[tuple[object, ...], Ledger] = weakref.WeakValueDictionary()


def shared_ledger(url: Url | None = None, *, masking: MaskingRules | None = None) -> Ledger:
    """Return one open ledger for all who name it alike, so that their appends share commits. Do not close it."""
    resolved = resolve_url(url)
    settings = (os.environ.get(f"NODELEDGER_{name}") for name in ("HOME", "KEY", "BLOBS"))
    identity = (resolved if "://" in resolved else os.path.realpath(resolved), id(masking), *settings)
    led = _shared.get(identity)
    if led is None or led.log.closed or not led.log.database.is_in_place():
        led = _shared[identity] = run_blocking(Ledger.open(resolved, masking=masking))
    return led


class TraceSystem(
    BlockingNodeMethods, BlockingQueryMethods, BlockingStateMethods, BlockingFileMethods, BlockingHistoryMethods
):
    """A `Trace` for blocking code. Nothing is opened until `initialize`, and nothing needs closing."""

    def __init__(self, task_id: str, base_dir: Url | None = None, *, masking: MaskingRules | None = None) -> None:
        self.task_id = task_id
        self.base_dir = base_dir
        self._masking = masking
        self._ledger: Ledger | None = None
        self._trace: Trace | None = None

    @classmethod
    def of(cls, trace: Trace, led: Ledger) -> Self:
        system = cls(trace.task_id, led.url)
        system._ledger, system._trace = led, trace
        return system

    def initialize(
        self,
        task_input: Any = None,
        force: bool = False,
        *,
        agent: str | None = None,
        domain: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        baggage: Mapping[str, Any] | None = None,
        exist_ok: bool = True,
    ) -> None:
        """Create the task, or resume it at its current node. `force` starts a new tree, and the log keeps the old."""
        self._ledger = self._ledger or shared_ledger(self.base_dir, masking=self._masking)
        self._trace = run_blocking(
            self._ledger.trace(
                self.task_id,
                task_input,
                agent=agent,
                domain=domain,
                metadata=metadata,
                baggage=baggage,
                exist_ok=exist_ok,
                force=force,
            )
        )

    @property
    def asynchronous(self) -> Trace:
        if self._trace is None:
            raise TraceNotInitializedError(f"call initialize() on task {self.task_id!r} first")
        return self._trace

    @property
    def id(self) -> str:
        """The task's UUID."""
        return self.asynchronous.id


class BlockingLedger(
    BlockingTaskMethods,
    BlockingLogMethods,
    BlockingVerificationMethods,
    BlockingInvestigationMethods,
    BlockingUpkeepMethods,
    BlockingFormatMethods,
    BlockingTransferMethods,
    BlockingAccessMethods,
):
    """A `Ledger` for blocking code."""

    asynchronous: Ledger

    def trace(self, task_id: str, task_input: Any = None, **options: Any) -> TraceSystem:
        """See `Ledger.trace`."""
        return TraceSystem.of(run_blocking(self.asynchronous.trace(task_id, task_input, **options)), self.asynchronous)

    def find_trace(self, reference: str) -> TraceSystem:
        return TraceSystem.of(run_blocking(self.asynchronous.find_trace(reference)), self.asynchronous)

    def masked(self) -> "BlockingLedger":
        return BlockingLedger(self.asynchronous.masked())

    def close(self) -> None:
        run_blocking(self.asynchronous.aclose())

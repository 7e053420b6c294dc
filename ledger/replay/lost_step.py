"""Telling when a resumed run has done again what a killed one did after its last snapshot."""

from ledger.recording.call import Call
from ledger.replay.matching import Replay
from ledger.replay.records import RecordedCall


class LostStep:
    """It lies in the innermost unfinished or failed calls or, if there are none, just after the record's last call."""

    def __init__(self) -> None:
        self._unfinished: dict[bytes, RecordedCall] | None = None

    def ends_with(self, call: Call, replay: Replay | None, *, finished: bool) -> bool:
        """Take the start or the finish of a live call, and say whether the whole step has now been done again."""
        if replay is None:
            return True
        if finished and call.definition.observed:
            return False
        if self._unfinished is None:
            records = replay.records.by_slot.copy().values()
            pending = [r for r in records if (r.is_pending or r.retried) and not r.key.observed]
            callers = {record.key.caller for record in pending}
            self._unfinished = {record.slot: record for record in pending if record.slot not in callers}
        assert call.caller is not None
        self._unfinished.pop(call.slot if finished else call.caller.slot, None)
        # One that is done without having been claimed gave way to another call.
        is_left = any(record.claimed or not record.done for record in list(self._unfinished.values()))
        return not (is_left or replay.outstanding or replay.has_forked)

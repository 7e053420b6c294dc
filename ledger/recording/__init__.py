"""Recording calls, and carrying their context. Each call goes to a `Sink`: the queue here, or a run in `replay`.

Integrations use `begin_call`, `finish_call` (and their async forms) for calls that another framework runs, and
`configured_ledger` to write to the ledger in any other way. Spans whose scope is `TRACER_NAME` are already recorded.
"""

from ledger.recording.call import Call, Pause, annotate, current
from ledger.recording.decorator import skill
from ledger.recording.hooks import EventContext, hook, unhook
from ledger.recording.lifecycle import abegin_call, afinish_call, begin_call, finish_call
from ledger.recording.outputs import areuse, fingerprint, reuse
from ledger.recording.propagation import extract, inject
from ledger.recording.queue import aflush, flush
from ledger.recording.settings import configure, configured_ledger
from ledger.recording.spans import TRACER_NAME

__all__ = [
    "TRACER_NAME",
    "Call",
    "EventContext",
    "Pause",
    "abegin_call",
    "afinish_call",
    "aflush",
    "annotate",
    "areuse",
    "begin_call",
    "configure",
    "configured_ledger",
    "current",
    "extract",
    "fingerprint",
    "finish_call",
    "flush",
    "hook",
    "inject",
    "reuse",
    "skill",
    "unhook",
]

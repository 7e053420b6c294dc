"""An async, event-sourced, signed ledger for AI agents.

Each name is imported when it is first used, so a program pays only for the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ledger.api.blocking import BlockingLedger, TraceSystem
    from ledger.api.ledger import Ledger
    from ledger.api.log import LogEvent
    from ledger.api.opening import open
    from ledger.audit.report import Problem, VerifyReport
    from ledger.compression import ActionCompressor
    from ledger.display import format_node_detail_rich, trace_command, visualize_rich, visualize_text
    from ledger.errors import (
        AdoptionRequiredError,
        FileSystemStateError,
        FormatVersionError,
        IntegrityError,
        InvalidInputError,
        InvalidNodeStateError,
        LedgerError,
        LedgerNotFoundError,
        LimitError,
        MissingExtraError,
        MissingKeyError,
        NodeNotFoundError,
        ReplayError,
        TraceAlreadyExistsError,
        TraceNotInitializedError,
        TraceSystemError,
    )
    from ledger.projections.search import NodeSummary, TaskSummary
    from ledger.recording import (
        EventContext,
        annotate,
        configure,
        current,
        extract,
        fingerprint,
        flush,
        hook,
        inject,
        reuse,
        run,
        skill,
        wrap,
    )
    from ledger.trace.models import (
        ActionHistoryCompressed,
        ActionHistoryFact,
        ActionRecord,
        AgentInfo,
        DecisionRecord,
        ExecutionInfo,
        FileInfo,
        Metrics,
        NodeState,
        PendingTool,
        PendingToolsState,
        PlanState,
        TaskInfo,
        ThinkingState,
        TraceNode,
        TraceTree,
    )
    from ledger.trace.trace import Trace
    from ledger.values import MaskingRules, StoredObject, register

_EXPORTS = {
    "ledger.api.blocking": ("BlockingLedger", "TraceSystem"),
    "ledger.api.ledger": ("Ledger",),
    "ledger.api.log": ("LogEvent",),
    "ledger.api.opening": ("open",),
    "ledger.audit.report": ("Problem", "VerifyReport"),
    "ledger.compression": ("ActionCompressor",),
    "ledger.display": ("format_node_detail_rich", "trace_command", "visualize_rich", "visualize_text"),
    "ledger.errors": (
        "AdoptionRequiredError",
        "FileSystemStateError",
        "FormatVersionError",
        "IntegrityError",
        "InvalidInputError",
        "InvalidNodeStateError",
        "LedgerError",
        "LedgerNotFoundError",
        "LimitError",
        "MissingExtraError",
        "MissingKeyError",
        "NodeNotFoundError",
        "ReplayError",
        "TraceAlreadyExistsError",
        "TraceNotInitializedError",
        "TraceSystemError",
    ),
    "ledger.projections.search": ("NodeSummary", "TaskSummary"),
    "ledger.recording": (
        "EventContext",
        "annotate",
        "configure",
        "current",
        "extract",
        "fingerprint",
        "flush",
        "hook",
        "inject",
        "reuse",
        "run",
        "skill",
        "wrap",
    ),
    "ledger.trace.models": (
        "ActionHistoryCompressed",
        "ActionHistoryFact",
        "ActionRecord",
        "AgentInfo",
        "DecisionRecord",
        "ExecutionInfo",
        "FileInfo",
        "Metrics",
        "NodeState",
        "PendingTool",
        "PendingToolsState",
        "PlanState",
        "TaskInfo",
        "ThinkingState",
        "TraceNode",
        "TraceTree",
    ),
    "ledger.trace.trace": ("Trace",),
    "ledger.values": ("MaskingRules", "StoredObject", "register"),
}
__all__ = [
    "ActionCompressor",
    "ActionHistoryCompressed",
    "ActionHistoryFact",
    "ActionRecord",
    "AdoptionRequiredError",
    "AgentInfo",
    "BlockingLedger",
    "DecisionRecord",
    "EventContext",
    "ExecutionInfo",
    "FileInfo",
    "FileSystemStateError",
    "FormatVersionError",
    "IntegrityError",
    "InvalidInputError",
    "InvalidNodeStateError",
    "Ledger",
    "LedgerError",
    "LedgerNotFoundError",
    "LimitError",
    "LogEvent",
    "MaskingRules",
    "Metrics",
    "MissingExtraError",
    "MissingKeyError",
    "NodeNotFoundError",
    "NodeState",
    "NodeSummary",
    "PendingTool",
    "PendingToolsState",
    "PlanState",
    "Problem",
    "ReplayError",
    "StoredObject",
    "TaskInfo",
    "TaskSummary",
    "ThinkingState",
    "Trace",
    "TraceAlreadyExistsError",
    "TraceNode",
    "TraceNotInitializedError",
    "TraceSystem",
    "TraceSystemError",
    "TraceTree",
    "VerifyReport",
    "annotate",
    "configure",
    "current",
    "extract",
    "fingerprint",
    "flush",
    "format_node_detail_rich",
    "hook",
    "inject",
    "open",
    "register",
    "reuse",
    "run",
    "skill",
    "trace_command",
    "visualize_rich",
    "visualize_text",
    "wrap",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'ledger' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

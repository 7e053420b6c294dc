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
    from ledger.audit.access.tokens import IssuedToken, Token
    from ledger.audit.report import Problem, VerifyReport
    from ledger.audit.upkeep import Compaction, Erasure, ErasureRecord, Hold, LegalHoldError, open_receipt
    from ledger.display import (
        format_node_detail_rich,
        format_node_detail_rich_async,
        trace_command,
        trace_command_async,
        visualize_rich,
        visualize_rich_async,
        visualize_text,
        visualize_text_async,
    )
    from ledger.display.completion import TraceCompleter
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
    from ledger.trace.compression import ActionCompressor, estimate_tokens
    from ledger.trace.files.blame import BlameLine, FileVersion
    from ledger.trace.files.directories import RestoreReport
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
    "ledger.audit.access.tokens": ("IssuedToken", "Token"),
    "ledger.audit.report": ("Problem", "VerifyReport"),
    "ledger.audit.upkeep": ("Compaction", "Erasure", "ErasureRecord", "Hold", "LegalHoldError", "open_receipt"),
    "ledger.display": (
        "format_node_detail_rich",
        "format_node_detail_rich_async",
        "trace_command",
        "trace_command_async",
        "visualize_rich",
        "visualize_rich_async",
        "visualize_text",
        "visualize_text_async",
    ),
    "ledger.display.completion": ("TraceCompleter",),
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
    "ledger.trace.compression": ("ActionCompressor", "estimate_tokens"),
    "ledger.trace.files.blame": ("BlameLine", "FileVersion"),
    "ledger.trace.files.directories": ("RestoreReport",),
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
    "BlameLine",
    "BlockingLedger",
    "Compaction",
    "DecisionRecord",
    "Erasure",
    "ErasureRecord",
    "EventContext",
    "ExecutionInfo",
    "FileInfo",
    "FileSystemStateError",
    "FileVersion",
    "FormatVersionError",
    "Hold",
    "IntegrityError",
    "InvalidInputError",
    "InvalidNodeStateError",
    "IssuedToken",
    "Ledger",
    "LedgerError",
    "LedgerNotFoundError",
    "LegalHoldError",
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
    "RestoreReport",
    "StoredObject",
    "TaskInfo",
    "TaskSummary",
    "ThinkingState",
    "Token",
    "Trace",
    "TraceAlreadyExistsError",
    "TraceCompleter",
    "TraceNode",
    "TraceNotInitializedError",
    "TraceSystem",
    "TraceSystemError",
    "TraceTree",
    "VerifyReport",
    "annotate",
    "configure",
    "current",
    "estimate_tokens",
    "extract",
    "fingerprint",
    "flush",
    "format_node_detail_rich",
    "format_node_detail_rich_async",
    "hook",
    "inject",
    "open",
    "open_receipt",
    "register",
    "reuse",
    "run",
    "skill",
    "trace_command",
    "trace_command_async",
    "visualize_rich",
    "visualize_rich_async",
    "visualize_text",
    "visualize_text_async",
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

"""The task folder of AKG's TraceSystem: `trace.json`, and a folder of plain files for each node."""

TRACE_FILE = "trace.json"
CURRENT_FILE = "current_node.txt"
STATE_FILE = "state.json"
THINKING_FILE = "thinking.json"
HISTORY_FILE = "actions/action_history_fact.json"
PENDING_FILE = "actions/pending_tools.json"
EXTRA_FIELDS = ("kind", "status", "agent", "version", "error", "context", "baggage")
"""Fields that a ledger's node has and AKG's lacks. AKG ignores them in an export."""

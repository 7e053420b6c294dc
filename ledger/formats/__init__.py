"""Import and export: other tools' files in, and tasks out."""

EXPORT_FORMATS = ("atif", "otlp", "jsonl", "mermaid", "graphviz", "agent-trace", "akg")

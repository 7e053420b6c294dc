"""Recording programs that are not written in Python: any command, and Claude Code through its hooks."""

"""Following calls and data between nodes: lineage, root cause and comparison."""

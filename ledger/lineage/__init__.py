"""Following calls and data between nodes: lineage, the cause of a failure, and comparison of nodes and runs."""

"""What model calls used: token counts, read from each source's own fields."""

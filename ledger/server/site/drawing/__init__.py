"""Values, code and graphs as markup or geometry. Nothing here does I/O."""

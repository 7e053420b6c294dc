"""Import and export: other tools' files in, and tasks out."""

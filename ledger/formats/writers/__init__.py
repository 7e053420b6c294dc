"""Pure writers: each turns the masked nodes of a task into one format."""

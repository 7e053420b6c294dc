"""Who may read and write through the server: tokens, their scopes, and the record of what was revealed."""

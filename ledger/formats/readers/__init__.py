"""Pure readers: each turns one format's JSON records into drafts of nodes."""

"""Views that are folded from events, and queries over the index. All of it can be dropped and made again."""

"""The audit site: pages drawn on the server, from what a signed-in token's `ScopedView` gives."""

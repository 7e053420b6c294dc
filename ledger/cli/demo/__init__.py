"""The story that `nodeledger demo` tells."""

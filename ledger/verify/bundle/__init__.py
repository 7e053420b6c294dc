"""Evidence bundles: one file that a stranger can check with a public key. docs/audit.md gives the format."""

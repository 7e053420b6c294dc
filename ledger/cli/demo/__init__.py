"""What `nodeledger demo` runs: a scripted agent, and the steps that it is put through."""

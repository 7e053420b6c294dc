"""Recording and replaying the requests of model providers' own SDKs."""

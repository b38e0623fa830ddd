"""A server for the protocol of the `e2b` SDK, on a sandbox pool."""

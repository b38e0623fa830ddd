"""Runs a policy over episodes, for `evaluate`, `agentenv eval` and `agentenv run`."""

"""The checks, capacity estimates and cleanup behind `agentenv doctor`."""

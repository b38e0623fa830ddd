"""Fixtures, envs and helpers for the tests. Guests import the env modules."""

"""Benchmarks: `python -m bench NAME`. docs/benchmarks.md has the method and the results."""

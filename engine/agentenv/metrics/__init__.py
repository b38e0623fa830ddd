"""Metrics of a running engine, and their outputs: run directory, alerts, Prometheus and `ps`."""

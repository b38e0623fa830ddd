"""Runs guests on the nodes of a Ray cluster. Supervisors and recovery logs stay in the trainer."""

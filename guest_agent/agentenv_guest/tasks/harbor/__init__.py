"""Runs and grades Harbor tasks for Shell-v0."""

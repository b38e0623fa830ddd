"""Supervises each guest, and restores it from checkpoints and a journal."""

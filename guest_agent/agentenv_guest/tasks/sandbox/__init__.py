"""The guest of the sandbox API: one container, whose processes and files the host drives."""

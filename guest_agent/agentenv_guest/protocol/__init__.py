"""The wire formats, which the host and the guest share. No module here does I/O."""

"""The Firecracker backend: a microVM for each guest, restored from one snapshot."""

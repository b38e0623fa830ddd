"""The speed and memory of microVMs, for a host with hardware virtualization."""

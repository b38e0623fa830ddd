"""Backends that run guests. `base` defines the interface; `selection` picks an implementation."""

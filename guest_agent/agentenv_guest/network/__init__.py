"""Forwards a guest's connections to the host's proxy and service broker."""

"""Reads Compose files, and converts their services to the specs that a guest runs."""

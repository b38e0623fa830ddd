"""Implements `agentenv report`: renders a run directory as one HTML page and PNG charts."""

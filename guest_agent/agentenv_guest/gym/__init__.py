"""The adapter for Gymnasium envs, and the serialization of their state."""

"""Scenario configuration: `model` defines the schema, and `files` loads it from TOML or YAML."""

"""The guest server, which handles requests for any type of env through an `EnvAdapter`."""

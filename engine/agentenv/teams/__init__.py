"""Multi-agent envs, and the messages, services and directories that agents share."""

"""`agentenv serve`: an OpenEnv server that gives each session an isolated env."""

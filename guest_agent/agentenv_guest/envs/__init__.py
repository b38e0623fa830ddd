"""The built-in Gymnasium envs, by id. Each is imported only when it is used."""

ENTRY_POINTS = {"GridWorld-v0": "agentenv_guest.envs.gridworld:GridWorld"}

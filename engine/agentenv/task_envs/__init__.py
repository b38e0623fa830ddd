"""The host side of the task envs: config models, Harbor task loading and the guest's spec."""

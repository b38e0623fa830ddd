"""Code shared by the benchmarks: the runner, its subprocesses and synthetic envs."""

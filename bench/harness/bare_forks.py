"""The floor for a process per env: forks that step on a byte, and write back their observation.

They have no namespaces, digests, infos or recovery, and sample their own actions in advance.
"""

import gc
import os
import signal
from itertools import cycle
from typing import NoReturn

import gymnasium

_ACTION_COUNT = 64


def _serve_steps(env_id: str, request_fd: int, reply_fd: int) -> NoReturn:
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        env = gymnasium.make(env_id, disable_env_checker=True)
        actions = cycle([env.action_space.sample() for _ in range(_ACTION_COUNT)])
        env.reset()
        while os.read(request_fd, 1):
            observation, _, terminated, truncated, _ = env.step(next(actions))
            if terminated or truncated:
                observation, _ = env.reset()
            os.write(reply_fd, observation.tobytes())
    finally:
        os._exit(0)


class BareForks:
    def __init__(self, env_id: str, env_count: int) -> None:
        with gymnasium.make(env_id) as env:
            self._observation_bytes = env.observation_space.sample().nbytes
        gc.freeze()
        self._pids: list[int] = []
        self._request_fds: list[int] = []
        self._reply_fds: list[int] = []
        for _ in range(env_count):
            (request_read_fd, request_fd), (reply_fd, reply_write_fd) = os.pipe(), os.pipe()
            if (pid := os.fork()) == 0:
                os.close(request_fd)
                _serve_steps(env_id, request_read_fd, reply_write_fd)
            os.close(request_read_fd)
            os.close(reply_write_fd)
            self._pids.append(pid)
            self._request_fds.append(request_fd)
            self._reply_fds.append(reply_fd)
        self.step(None)

    def step(self, actions: object) -> None:
        for fd in self._request_fds:
            os.write(fd, b".")
        for fd in reversed(self._reply_fds):  # Waiting for the last one first saves wakeups.
            if len(os.read(fd, self._observation_bytes)) != self._observation_bytes:
                raise RuntimeError("a fork has exited, or its observation exceeds one read")
        # The forks that ran last are still in the CPU cache.
        self._request_fds.reverse()
        self._reply_fds.reverse()

    def close(self) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
        for pid in self._pids:
            os.waitpid(pid, 0)

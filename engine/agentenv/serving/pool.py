"""Leases an env to each session, and restores it to its initial snapshot afterwards."""

import itertools
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agentenv.errors import AgentEnvError
from agentenv.serving.codec import SpaceCodec
from agentenv.vector.async_vector_env import AcquiredEnv, AsyncAgentVectorEnv
from agentenv.vector.snapshots import Snapshot

logger = logging.getLogger("agentenv")


class OpenEnvError(Exception):
    """An error for the client. `reply` is its message, with one of OpenEnv's error codes."""

    def __init__(self, code: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.reply = {"type": "error", "data": {"message": message, "code": code, **details}}


class SessionEnvPool:
    """The envs of a server, one for each concurrent session."""

    def __init__(
        self,
        envs: AsyncAgentVectorEnv,
        initial_snapshot: Snapshot,
        task_names: list[str] | None,
        seed: int | None,
        is_shell: bool,
    ) -> None:
        self._envs = envs
        self._initial_snapshot = initial_snapshot
        self.task_names = task_names  # None unless the env is a task env.
        self.codec = SpaceCodec(envs.single_observation_space, envs.single_action_space, is_shell)
        # All sessions start from one snapshot, so without seeds they would run the same episode.
        self.default_seeds = itertools.count(secrets.randbits(30) if seed is None else seed)
        self.is_closing = False
        self._session_count = 0
        self._dirty_env_ids: set[int] = set()

    def mark_dirty(self, env: AcquiredEnv) -> None:
        """Record that `env` must be restored before another session uses it."""
        self._dirty_env_ids.add(env.env_id)

    async def _restore_if_dirty(self, env: AcquiredEnv) -> None:
        if env.env_id not in self._dirty_env_ids or self.is_closing:
            return
        # A restore replaces the guest. A reset would keep any state that the env's code retains.
        await env.restore(self._initial_snapshot)
        self._dirty_env_ids.remove(env.env_id)

    @asynccontextmanager
    async def lease_env(self) -> AsyncIterator[AcquiredEnv]:
        """Yield an env in its initial state, or raise `OpenEnvError` if all are in sessions.

        It waits only for an env whose session has ended and which is still being restored.
        """
        max_sessions = self._envs.num_envs
        if self._session_count == max_sessions:
            raise OpenEnvError(
                "CAPACITY_REACHED",
                f"all {max_sessions} sessions are in use",
                active_sessions=max_sessions,
                max_sessions=max_sessions,
            )
        self._session_count += 1
        async with self._envs.acquire() as env:
            try:
                await self._restore_if_dirty(env)  # Retries a restore that failed below.
                yield env
            except AgentEnvError as error:
                message = f"could not restore an env for the session: {error}"
                raise OpenEnvError("FACTORY_ERROR", message) from None
            finally:
                self._session_count -= 1
                try:
                    await self._restore_if_dirty(env)
                except AgentEnvError as error:
                    if not self.is_closing:
                        logger.error("could not restore env %d: %s", env.env_id, error)

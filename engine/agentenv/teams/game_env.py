"""Runs an existing PettingZoo parallel env, with all its agents, in one guest."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agentenv.errors import EnvError, ScenarioError
from agentenv.teams.team_env import AgentParallelEnv
from agentenv.vector.controller import ResetNeededError
from agentenv.vector.env_state import EnvStatus
from agentenv.vector.single_env import AgentENV
from agentenv_guest.gym.multi_agent import ParallelEnvAdapter


def _unpack_result(result: Any, info: dict[str, Any], dict_count: int) -> list[Any]:
    """Validate the guest's result. Return the live agents, `dict_count` dicts and the infos."""
    match result:
        case [list(), *dicts] if len(dicts) == dict_count:
            if all(isinstance(value, dict) for value in (*dicts, info.get("infos"))):
                return [*result, info["infos"]]
    raise EnvError(f"the env did not return a dict for each part of its result: {result!r:.200}")


class GameEnv(AgentParallelEnv):
    """A proxy for a PettingZoo parallel env that runs in one guest.

    Create it with `agentenv.pettingzoo.parallel_env`.
    """

    def __init__(self, factory: Callable[..., Any] | str, options: dict[str, Any]) -> None:
        if not (callable(factory) or (isinstance(factory, str) and ":" in factory)):
            raise ScenarioError(
                "expected a scenario file, a function that makes a PettingZoo parallel env, or "
                f"its name as module:function, got {factory!r:.100}."
            )
        adapter_factory = partial(ParallelEnvAdapter, factory, options.pop("config", {}))
        self._env = AgentENV(adapter_factory, **options)
        try:
            agents, spaces, metadata, self.render_mode, state_space = self._env.call(
                "describe_agents"
            )
        except BaseException:
            self.close()
            raise
        self.possible_agents = agents
        self.metadata = metadata or {}
        observation_spaces, action_spaces = zip(*spaces, strict=True)
        self.observation_spaces = dict(zip(agents, observation_spaces, strict=True))
        self.action_spaces = dict(zip(agents, action_spaces, strict=True))
        if state_space is not None:
            self.state_space = state_space
        self.agents: list[Any] = []

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Start an episode.

        Args:
            seed: The seed for the env's `reset`.
            options: The options for the env's `reset`.

        Returns:
            The observations and the infos, by agent.
        """
        result, info = self._env.reset(seed=seed, options=options)
        self.agents, self._observations, infos = _unpack_result(result, info, dict_count=1)
        return self._observations, infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
        """Step the env. A declared fault truncates every agent at its last observation.

        Args:
            actions: The action of each live agent.

        Returns:
            The observations, rewards, terminations, truncations and infos, by agent.

        Raises:
            UsageError: No episode is in progress.
            EnvError: The env returned a malformed result.
        """
        if not self.agents:
            raise ResetNeededError("no agent is active: call reset() before step()")
        result, *_, info = self._env.step(actions)
        if "fault" in info:
            agents, self.agents = self.agents, []
            return (
                {agent: self._observations[agent] for agent in agents},
                dict.fromkeys(agents, 0.0),
                dict.fromkeys(agents, False),
                dict.fromkeys(agents, True),
                {agent: dict(info) for agent in agents},
            )
        self.agents, self._observations, *rest = _unpack_result(result, info, dict_count=4)
        return self._observations, *rest

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env in the guest, or read an attribute.

        Args:
            name: The name of the method or attribute.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            The method's result, or the attribute's value if it is not callable.
        """
        return self._env.call("call_parallel_env", name, *args, **kwargs)

    def state(self) -> Any:
        """Return the env's global state.

        Raises:
            NotImplementedError: The env has no `state_space`.
        """
        if not hasattr(self, "state_space"):
            raise NotImplementedError("the env has no state_space")
        return self.call("state")

    def render(self) -> Any:
        """Return the result of the env's `render`."""
        return self.call("render")

    def status(self) -> EnvStatus:
        """Return the status of the env and its guest."""
        return self._env.status()

    def close(self) -> None:
        """Close the env and terminate its guest."""
        self._env.close()

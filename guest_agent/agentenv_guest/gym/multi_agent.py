"""The guest side of the PettingZoo interfaces: shared directories, and parallel envs."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from agentenv_guest.gym import factories
from agentenv_guest.protocol.spaces import OpaqueSpace
from agentenv_guest.system import shared_directories
from agentenv_guest.system.file_tree import MAX_BYTES


class SharedDirectoryWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Empties a team's shared directories at each reset, and pickles their files with the env."""

    # The host calls these two by name.
    read_shared = staticmethod(shared_directories.read_if_changed)
    write_shared = staticmethod(shared_directories.apply_changes)

    def __init__(self, pickled_factory: bytes, directories: Sequence[str]) -> None:
        super().__init__(factories.create_env(pickled_factory))
        self._directories = directories

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for directory in self._directories:
            shared_directories.apply_changes(directory, ["."], [shared_directories.ROOT_ENTRY])
        return self.env.reset(seed=seed, options=options)

    def __getstate__(self) -> Any:
        trees = [
            shared_directories.read_if_changed(directory, 0, MAX_BYTES)
            for directory in self._directories
        ]
        if errors := [tree for tree in trees if isinstance(tree, str)]:
            raise OSError(errors[0])
        return vars(self), trees

    def __setstate__(self, state: Any) -> None:
        attributes, trees = state
        vars(self).update(attributes)
        for directory, entries in zip(self._directories, trees, strict=True):
            shared_directories.apply_changes(directory, ["."], entries)


class ParallelEnvAdapter(gymnasium.Env[Any, Any]):
    """Presents a PettingZoo parallel env as one Gymnasium env.

    The observation holds every result except the infos, so the replay digest covers each agent's
    observation, reward and flags. The host calls the public methods by name.
    """

    observation_space = action_space = OpaqueSpace("game")

    def __init__(self, factory: Callable[..., Any] | str, config: dict[str, Any]) -> None:
        create = factories.resolve_env_source(factory) if isinstance(factory, str) else factory
        self.parallel_env = create(**config)
        if not hasattr(self.parallel_env, "possible_agents") or hasattr(
            self.parallel_env, "agent_iter"
        ):
            raise TypeError(
                "expected a PettingZoo ParallelEnv with possible_agents, got "
                f"{type(self.parallel_env).__name__}. Pass its module's `parallel_env`."
            )

    def describe_agents(self) -> Any:
        """Return the agents, their spaces, the metadata, the render mode and the state space."""
        env = self.parallel_env
        agents = list(env.possible_agents)
        spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        attributes = (
            getattr(env, name, None) for name in ("metadata", "render_mode", "state_space")
        )
        return agents, spaces, *attributes

    def call_parallel_env(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Return attribute `name` of the parallel env, or its result if it is callable."""
        env = self.parallel_env
        attribute = getattr(env if hasattr(env, name) else env.unwrapped, name)
        return attribute(*args, **kwargs) if callable(attribute) else attribute

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        return [list(self.parallel_env.agents), observations], {"infos": infos}

    def step(self, action: Any) -> Any:
        *results, infos = self.parallel_env.step(action)
        return [list(self.parallel_env.agents), *results], 0.0, False, False, {"infos": infos}

    def close(self) -> None:
        self.parallel_env.close()

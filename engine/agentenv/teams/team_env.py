"""Runs a scenario as a PettingZoo `ParallelEnv`, with one guest for each agent."""

import random
from collections.abc import Mapping
from typing import Any, Self

from gymnasium.spaces import Space
from pettingzoo import ParallelEnv

from agentenv.errors import AgentEnvError, BackendError, EnvError, UsageError
from agentenv.faults import DeclaredFault
from agentenv.teams.messages import MessageBatch, MessageRouter
from agentenv.teams.plan import TeamPlan
from agentenv.vector.arguments import validate_seed
from agentenv.vector.controller import Operation, ResetNeededError
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.env_state import EnvStatus
from agentenv.vector.operations import call_method, gather, reset_env, step_env


def _capture_error[T](operation: Operation[T]) -> Operation[T | AgentEnvError]:
    try:
        return (yield from operation)
    except AgentEnvError as error:
        return error


class AgentParallelEnv(ParallelEnv):  # type: ignore[misc]
    """The base class of `TeamEnv` and `GameEnv`. As a context manager, it closes the env."""

    observation_spaces: dict[Any, Space[Any]]
    action_spaces: dict[Any, Space[Any]]

    def observation_space(self, agent: Any) -> Space[Any]:
        """Return the observation space of `agent`."""
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space[Any]:
        """Return the action space of `agent`."""
        return self.action_spaces[agent]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class TeamEnv(AgentParallelEnv):
    """A PettingZoo parallel env in which each agent is an env with its own guest.

    Create it with `agentenv.pettingzoo.parallel_env`.
    """

    render_mode = None

    def __init__(self, plan: TeamPlan) -> None:
        self.metadata = {"name": "agentenv_team", "render_modes": []}
        self.possible_agents = list(plan.groups)
        self.agents: list[str] = []
        self._team = plan.team
        self._shared_directories = plan.shared_directories
        self._router = MessageRouter(plan.team, plan.recipients)
        groups = [group.build_images() for group in plan.groups.values()]
        self._driver, controllers = BlockingDriver.start_per_group(groups)
        # Each controller has one env, with env_id 0.
        self._controllers = dict(zip(self.possible_agents, controllers, strict=True))
        self._first_seed = groups[0].options.seed
        self._seed_generator = random.Random()
        self.observation_spaces, self.action_spaces = {}, {}
        for agent, controller in self._controllers.items():
            env_metadata = controller.env_metadata
            self.observation_spaces[agent] = self._router.wrap_observation_space(
                agent, env_metadata.observation_space
            )
            self.action_spaces[agent] = self._router.wrap_action_space(
                agent, env_metadata.action_space
            )
            has_directory = any(agent in directory.agents for directory in plan.shared_directories)
            if has_directory and controller.guest_handles[0].backend == "process":
                self.close()
                raise BackendError(
                    f"the process backend cannot give {agent!r} a shared directory, as its guests "
                    'have no file system of their own. Use backend="sandbox" or "firecracker".'
                )

    def _gather_outcomes[T](
        self, operations: Mapping[str, Operation[T]]
    ) -> dict[str, T | AgentEnvError]:
        """Run all agents' operations to completion, and return each one's result or error."""
        guarded = {agent: _capture_error(operation) for agent, operation in operations.items()}
        return self._driver.run_operation(gather(guarded))

    def _gather_results[T](self, operations: Mapping[str, Operation[T]]) -> dict[str, T]:
        """Run all agents' operations to completion. Raise the first error, naming its agent."""
        results = {}
        for agent, outcome in self._gather_outcomes(operations).items():
            if isinstance(outcome, AgentEnvError):
                raise type(outcome)(f"agent {agent!r}: {outcome}") from None
            results[agent] = outcome
        return results

    def _select_reset_options(
        self, agent: str, options: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Return the common options that apply to `agent`, overridden by `options[agent]`."""
        if self._controllers[agent].guest_handles[0].group.profile.has_named_tasks:
            common_keys = options.keys() & {"task"}
        else:
            common_keys = options.keys() - self._controllers.keys()
        return {key: options[key] for key in common_keys} | dict(options.get(agent, {})) or None

    def reset(
        self, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start an episode for all agents, with empty shared directories.

        Args:
            seed: Agent `i` is reset with `seed + i`, or with `seed` if the team has `same_seed`.
                If it is None, only a team with `same_seed` draws one.
            options: Options for all agents. A key that names an agent holds options for that
                agent only. Of the common options, a task env receives only `task`.

        Returns:
            The observations and the infos, by agent.

        Raises:
            EnvError: An agent's env failed to reset.
        """
        seed = self._first_seed if seed is None else validate_seed(seed)
        self._first_seed = None
        self.agents = []
        if seed is not None:
            self._seed_generator.seed(seed)
        elif self._team.same_seed:
            seed = self._seed_generator.getrandbits(31)
        seed_stride = 0 if self._team.same_seed else 1
        operations = {}
        for index, (agent, controller) in enumerate(self._controllers.items()):
            agent_seed = None if seed is None else seed + seed_stride * index
            agent_options = self._select_reset_options(agent, options or {})
            operations[agent] = reset_env(controller, 0, agent_seed, agent_options)
        results = self._gather_results(operations)
        infos = {agent: info for agent, (_, info) in results.items()}
        for directory in self._shared_directories:
            directory.clear_contents()
        self._sync_shared_directories(infos)
        self.agents = list(self.possible_agents)
        observations = {
            agent: self._router.wrap_observation(agent, observation, {})
            for agent, (observation, _) in results.items()
        }
        return observations, infos

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Step all live agents concurrently, deliver their messages and merge shared directories.

        A declared fault truncates only its own agent, which gets `info["fault"]` and no reward.

        Args:
            actions: The action of each live agent. That of an agent with recipients has the form
                `{"action": ..., "messages": {recipient: message}}`.

        Returns:
            The observations, rewards, terminations, truncations and infos, by agent.

        Raises:
            UsageError: No episode is in progress, an action is missing, or a message is invalid.
                No agent has stepped.
        """
        agents, messages = self.agents, MessageBatch()
        if not agents:
            raise ResetNeededError("no agent is active: call reset() before step()")
        if actions.keys() - self._controllers.keys() or not all(map(actions.__contains__, agents)):
            raise UsageError(f"expected an action for each of {agents}, got {list(actions)}")
        env_actions = {
            agent: self._router.unwrap_action(agent, actions[agent], messages) for agent in agents
        }
        self.agents = []  # If the step raises, the caller must reset.
        results = self._gather_results(
            {agent: step_env(self._controllers[agent], 0, env_actions[agent]) for agent in agents}
        )
        env_observations, rewards, terminated, truncated, infos = (
            dict(zip(agents, column, strict=True)) for column in zip(*results.values(), strict=True)
        )
        healthy_agents = [
            agent for agent in agents if not isinstance(infos[agent].get("fault"), DeclaredFault)
        ]
        self._sync_shared_directories({agent: infos[agent] for agent in healthy_agents})
        if self._team.shared_reward:
            rewards |= dict.fromkeys(healthy_agents, sum(rewards.values()))
        if self._team.ends_together:
            for flags in (terminated, truncated):
                if any(flags[agent] for agent in healthy_agents):
                    flags |= dict.fromkeys(healthy_agents, True)
        self.agents = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        observations = {
            agent: self._router.wrap_observation(agent, env_observations[agent], messages)
            for agent in agents
        }
        return observations, rewards, terminated, truncated, infos

    def _sync_shared_directories(self, infos: Mapping[str, dict[str, Any]]) -> None:
        """Synchronize the copies of the agents in `infos`, and add any errors to their infos."""
        for directory in self._shared_directories:
            reads = {agent: directory.read_args for agent in directory.agents if agent in infos}
            updates, errors = directory.merge_changes(self._call_agents("read_shared", reads))
            writes = {agent: (directory.path, *update) for agent, update in updates.items()}
            for agent, error in self._call_agents("write_shared", writes).items():
                if error:
                    errors[agent] = f"{directory.path} could not be updated: {error}"
                    directory.mark_stale(agent)
            for agent, error in errors.items():
                infos[agent]["shared_folder"] = error

    def _call_agents(
        self, method_name: str, args_by_agent: Mapping[str, tuple[Any, ...]]
    ) -> dict[str, Any]:
        """Call a method of each agent's env, and return its result or its error's first line.

        It does not raise, so an agent with a corrupt copy or a lost guest blocks no other agent.
        """
        operations = {
            agent: call_method(self._controllers[agent], [0], method_name, args, {})
            for agent, args in args_by_agent.items()
        }
        replies = {}
        for agent, outcome in self._gather_outcomes(operations).items():
            # A rebuilt env does not have the agent's copy of the directory.
            if self._controllers[agent].dispatcher.states.rebuilt:
                outcome = EnvError("the agent's guest was lost")
            replies[agent] = (
                outcome[0] if isinstance(outcome, tuple) else str(outcome).split("\n")[0]
            )
        return replies

    def call(self, agent: str, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of one agent's env, or read an attribute.

        Args:
            agent: The agent's name.
            name: The name of the method or attribute.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            The method's result, or the attribute's value if it is not callable.

        Raises:
            UsageError: `agent` is not in `possible_agents`.
        """
        if agent not in self._controllers:
            raise UsageError(f"unknown agent {agent!r}: expected one of {self.possible_agents}")
        operation = call_method(self._controllers[agent], [0], name, args, kwargs)
        return self._driver.run_operation(operation)[0]

    def status(self) -> dict[str, EnvStatus]:
        """Return the status of each agent's env and guest."""
        self._driver.poll_events()
        return {
            agent: controller.get_statuses()[0] for agent, controller in self._controllers.items()
        }

    def close(self) -> None:
        """Close all agents' envs and terminate their guests."""
        self._driver.close()

"""Plans a team from a scenario file: an env group for each agent, and the channels between them."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.network.service_broker import ServiceBroker, ServiceRoute
from agentenv.scenario import files
from agentenv.scenario.team import AgentIndex, TeamConfig
from agentenv.scheduler.plan import EnvGroup, load_scenario_groups
from agentenv.teams.shared_directories import SharedDirectory
from agentenv_guest.gym.multi_agent import SharedDirectoryWrapper
from agentenv_guest.network import services

# Each pair of a sender and a recipient adds an entry to two spaces, and work to every step.
_MAX_MESSAGE_PAIRS = 1 << 18


class TeamPlan(NamedTuple):
    team: TeamConfig
    groups: dict[str, EnvGroup]  # By agent. Their images are not built yet.
    recipients: dict[str, list[str]]  # By sender.
    shared_directories: list[SharedDirectory]


def _resolve_recipients(team: TeamConfig, agent_index: AgentIndex) -> dict[str, list[str]]:
    """Return each sender's recipients, with environment ids expanded to agent names."""
    names_by_sender: dict[str, list[str]] = defaultdict(list)
    for sender_name, names in team.messages.items():
        for sender in agent_index.resolve_names([sender_name], "messages"):
            names_by_sender[sender] += names
    recipients, pair_count = {}, 0
    for sender, names in names_by_sender.items():
        agents = agent_index.resolve_names(names, f"messages.{sender}")
        recipients[sender] = [agent for agent in agents if agent != sender]
        pair_count += len(recipients[sender])
        if pair_count > _MAX_MESSAGE_PAIRS:
            raise agent_index.make_error(
                "messages",
                f"there may be at most {_MAX_MESSAGE_PAIRS:,} pairs of a sender and a recipient.",
            )
    return {sender: recipients[sender] for sender in agent_index.agents if recipients.get(sender)}


def _resolve_service_routes(team: TeamConfig, agent_index: AgentIndex) -> dict[str, ServiceRoute]:
    routes = {}
    for name, service in team.services.items():
        agent_key = f"services.{name}.agent"
        provider, *other_agents = agent_index.resolve_names([service.agent], agent_key)
        if other_agents:
            raise agent_index.make_error(agent_key, f"name one agent, such as {provider!r}.")
        clients = agent_index.resolve_names(service.clients, f"services.{name}.clients")
        routes[name] = ServiceRoute(provider, [client for client in clients if client != provider])
    return routes


def _format_service_ports(ports: Mapping[str, int]) -> str:
    return " ".join(f"{name}:{port}" for name, port in ports.items())


def _add_services(groups: dict[str, EnvGroup], team: TeamConfig, agent_index: AgentIndex) -> None:
    """Give the broker and the service env vars to each group that offers or uses a service."""
    routes = _resolve_service_routes(team, agent_index)
    broker = ServiceBroker(routes)
    ports = {name: service.port for name, service in team.services.items()}
    for agent, group in groups.items():
        offered = {name: ports[name] for name in ports if routes[name].provider == agent}
        used = {name: ports[name] for name in ports if agent in routes[name].clients}
        if not (offered or used):
            continue
        if conflicts := [name for name in used if used[name] in offered.values()]:
            raise agent_index.make_error(
                f"services.{conflicts[0]}.port",
                f"the client {agent!r} offers its own service on port {used[conflicts[0]]}.",
            )
        if group.options.cluster:
            raise agent_index.make_error(
                "services", "services are relayed on one host, so `cluster` cannot be set."
            )
        env_vars = group.options.env_vars | {
            services.OFFERED_SERVICES_VAR: _format_service_ports(offered),
            services.USED_SERVICES_VAR: _format_service_ports(used),
        }
        options = group.options.model_copy(update={"env_vars": env_vars})
        groups[agent] = replace(group, options=options, service_broker=broker)


def _add_shared_directories(
    groups: dict[str, EnvGroup], team: TeamConfig, agent_index: AgentIndex
) -> list[SharedDirectory]:
    """Return the shared directories, and wrap each Gymnasium env that uses one.

    A shell task needs no wrapper, as it implements `read_shared` and `write_shared` itself.
    """
    directories = []
    for path, config in team.folders.items():
        agents = agent_index.resolve_names(config.agents, f"folders.{path}.agents")
        directories.append(SharedDirectory(path, agents, config.max_mb))
    for agent, group in groups.items():
        paths = [directory.path for directory in directories if agent in directory.agents]
        if not paths:
            continue
        if group.task_env_plan and not group.is_shell:
            raise agent_index.make_error(
                "folders", f"{agent!r} is neither a shell nor a Gymnasium env."
            )
        if not group.task_env_plan:
            factory = partial(SharedDirectoryWrapper, group.get_pickled_factory(0), paths)
            groups[agent] = replace(group, pickled_factories=[pickle.dumps((factory, {}))])
    return directories


def load_team_plan(path: Path, overrides: Mapping[str, Any]) -> TeamPlan:
    """Read and validate the scenario at `path`, without building images or starting guests."""
    team = files.load_team(path)
    scenario_groups = load_scenario_groups(path, overrides)
    agent_index = AgentIndex({group.id: group.count for group in scenario_groups}, f"{path}: ")
    groups = {
        agent: replace(group, id=agent, count=1)
        for group in scenario_groups
        for agent in agent_index.agents_by_id[group.id]
    }
    _add_services(groups, team, agent_index)
    recipients = _resolve_recipients(team, agent_index)
    directories = _add_shared_directories(groups, team, agent_index)
    return TeamPlan(team, groups, recipients, directories)

"""Defines a scenario's `[team]` table: how its agents communicate, and when their episodes end."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

import pydantic
from pydantic import AfterValidator, Field

from agentenv.errors import ScenarioError
from agentenv.scenario.model import MountPoint, Name, PositiveInteger
from agentenv.utils.text import escape_controls, format_suggestion

MAX_AGENTS = 4096
_AgentNames = Annotated[list[Name], Field(min_length=1)]


def _validate_service_name(name: str) -> str:
    is_dns_label = name.replace("-", "").isalnum() and name.isascii() and name[0].isalpha()
    if not is_dns_label or len(name) > 63 or name.lower() in ("localhost", "agentenv"):
        raise ValueError(
            "expected a host name such as `vault` or `db-1`, other than `localhost` and `agentenv`"
        )
    return name.lower()


class ServiceConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """A port that one agent listens on and that its `clients` may connect to."""

    agent: Name
    port: Annotated[PositiveInteger, Field(ge=1024, le=65535)]
    clients: _AgentNames


class SharedDirectoryConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """A directory that `agents` share."""

    agents: _AgentNames
    max_mb: Annotated[PositiveInteger, Field(le=32)] = 8


class TeamConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """The `[team]` table."""

    messages: dict[Name, _AgentNames] = {}
    message_length: Annotated[PositiveInteger, Field(le=1 << 20)] = 4096
    message_symbols: PositiveInteger | None = None
    services: Annotated[
        dict[Annotated[str, AfterValidator(_validate_service_name)], ServiceConfig],
        Field(max_length=32),
    ] = {}
    folders: dict[MountPoint, SharedDirectoryConfig] = {}
    shared_reward: bool = False
    ends_together: bool = False
    same_seed: bool = False


class AgentIndex:
    """Assigns names to a team's agents, and resolves references to them.

    An environment with the id `a` and a count of 3 has the agents `a_0`, `a_1` and `a_2`, and the
    name `a` refers to all three. With a count of 1, its only agent is named `a`.
    """

    def __init__(self, counts: Mapping[str, int], error_prefix: str) -> None:
        self._error_prefix = error_prefix
        if (agent_count := sum(counts.values())) > MAX_AGENTS:
            message = f"a team may have at most {MAX_AGENTS:,} agents, got {agent_count:,}."
            raise ScenarioError(escape_controls(error_prefix + message))
        self.agents_by_id = {
            name: [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
            for name, count in counts.items()
        }
        self.agents = [agent for agents in self.agents_by_id.values() for agent in agents]
        self._indices = {agent: index for index, agent in enumerate(self.agents)}
        if len(self._indices) < len(self.agents):
            ((duplicate, _),) = Counter(self.agents).most_common(1)
            message = f"two agents are named {duplicate!r}."
            raise ScenarioError(escape_controls(error_prefix + message))
        self._agents_by_name = {agent: [agent] for agent in self.agents} | self.agents_by_id

    def make_error(self, key: str, message: str) -> ScenarioError:
        """Return an error about `key` of the `[team]` table."""
        return ScenarioError(escape_controls(f"{self._error_prefix}team.{key}: {message}"))

    def resolve_names(self, names: Iterable[str], key: str) -> list[str]:
        """Return the agents that `names` refer to, in scenario order. Errors name `key`."""
        agents = set()
        for name in names:
            if name not in self._agents_by_name:
                hint = format_suggestion(name, self._agents_by_name)
                raise self.make_error(key, f"there is no agent {name!r}.{hint}")
            agents.update(self._agents_by_name[name])
        return sorted(agents, key=self._indices.__getitem__)

"""Isolated multi-agent envs with PettingZoo's parallel API."""

from pathlib import Path
from typing import Any

from agentenv.errors import require_extra
from agentenv.scheduler.plan import is_scenario_file
from agentenv.teams.plan import load_team_plan

with require_extra("pettingzoo", "a multi-agent env"):
    from agentenv.teams.game_env import GameEnv
    from agentenv.teams.team_env import TeamEnv


def parallel_env(env: Any, **options: Any) -> TeamEnv | GameEnv:
    """Create an isolated PettingZoo `ParallelEnv`.

    Args:
        env: A scenario file, each of whose envs becomes an agent with its own guest. Or a function
            that returns a PettingZoo parallel env, or its name as `"module:function"`, in which
            case the whole env runs in one guest.
        **options: The options of `agentenv.make`.

    Returns:
        A `TeamEnv` for a scenario file, otherwise a `GameEnv`. Both are context managers.

    Raises:
        ScenarioError: `env`, the scenario or an option is invalid.
        BackendError: The backend is unavailable, or lacks a feature that the team uses.
        EnvError: An env could not be created in its guest.
    """
    if is_scenario_file(env):
        return TeamEnv(load_team_plan(Path(env).expanduser(), options))
    return GameEnv(env, options)

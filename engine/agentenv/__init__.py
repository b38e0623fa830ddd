"""Isolated reinforcement-learning environments behind one Gymnasium vector env."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentenv.errors import (
        AgentEnvError,
        BackendError,
        CapacityError,
        EnvError,
        ImageError,
        ProcessLostError,
        SandboxClosedError,
        SandboxError,
        SaveError,
        ScenarioError,
        ServiceError,
        SnapshotError,
        UnknownUserError,
        UsageError,
    )
    from agentenv.evaluation.evaluator import evaluate
    from agentenv.faults import DeclaredFault
    from agentenv.registration import register
    from agentenv.sandboxes import SandboxPool, open_sandbox_pool
    from agentenv.task_envs.compose.project import load_compose
    from agentenv.vector.async_vector_env import open_vec
    from agentenv.vector.gymnasium_compat import AsyncVectorEnv
    from agentenv.vector.single_env import AgentENV, make
    from agentenv.vector.transfers import download, upload
    from agentenv.vector.vector_env import load_vec, make_vec

__all__ = [
    "AgentENV",
    "AgentEnvError",
    "AsyncVectorEnv",
    "BackendError",
    "CapacityError",
    "DeclaredFault",
    "EnvError",
    "ImageError",
    "ProcessLostError",
    "SandboxClosedError",
    "SandboxError",
    "SandboxPool",
    "SaveError",
    "ScenarioError",
    "ServiceError",
    "SnapshotError",
    "UnknownUserError",
    "UsageError",
    "download",
    "evaluate",
    "load_compose",
    "load_vec",
    "make",
    "make_vec",
    "open_sandbox_pool",
    "open_vec",
    "register",
    "upload",
]

# The module that defines each name. It is imported on first access, so that the command line and
# the helper processes import only what they use.
_LAZY_EXPORTS = {
    **{name: "errors" for name in __all__ if name.endswith("Error")},
    "DeclaredFault": "faults",
    "AgentENV": "vector.single_env",
    "AsyncVectorEnv": "vector.gymnasium_compat",
    "make": "vector.single_env",
    "make_vec": "vector.vector_env",
    "load_compose": "task_envs.compose.project",
    "load_vec": "vector.vector_env",
    "open_vec": "vector.async_vector_env",
    "SandboxPool": "sandboxes",
    "open_sandbox_pool": "sandboxes",
    "register": "registration",
    "upload": "vector.transfers",
    "download": "vector.transfers",
    "evaluate": "evaluation.evaluator",
}


def __getattr__(name: str) -> Any:
    if name in ("rllib", "pettingzoo", "sb3", "trl", "wrappers"):
        with import_module("agentenv.errors").require_extra(name, f"agentenv.{name}"):
            return import_module(f"agentenv.{name}")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'agentenv' has no attribute {name!r}")
    return getattr(import_module(f"agentenv.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY_EXPORTS]

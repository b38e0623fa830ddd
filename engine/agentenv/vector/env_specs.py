"""Builds the `spec` attribute of an isolated env, whose `make()` returns another isolated env."""

from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from gymnasium.envs.registration import EnvSpec

from agentenv_guest.gym.factories import create_env_with_overrides


def _make_isolated_env(env: Any, options: dict[str, Any], /, **kwargs: Any) -> Any:
    if callable(env):
        env = partial(create_env_with_overrides, partial(env, **options.get("config", {})))
    return resolve_name("agentenv:make")(env, **options | {"config": kwargs})


def create_isolating_spec(
    guest_spec: EnvSpec | None, env: Any, options: dict[str, Any]
) -> EnvSpec | None:
    """Return `guest_spec` with an entry point that depends only on the caller's own arguments."""
    if guest_spec is None:
        return None
    return replace(
        guest_spec,
        entry_point=partial(_make_isolated_env, env, options),
        vector_entry_point=None,
        kwargs={} if callable(env) else dict(options.get("config", {})),
        additional_wrappers=(),
        # The guest applies these two wrappers.
        order_enforce=False,
        disable_env_checker=True,
    )

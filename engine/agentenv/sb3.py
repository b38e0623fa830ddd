"""Isolated envs as a Stable-Baselines3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from agentenv.errors import UsageError
from agentenv.faults import DeclaredFault
from agentenv.vector import sb3_internals
from agentenv.vector.operations import gather, reset_env
from agentenv.vector.vector_env import AgentVectorEnv, make_vec


def _unbatch_info(info: dict[str, Any], env_count: int) -> list[dict[str, Any]]:
    """Split Gymnasium's batched info, in which `_key` is the mask of `key`, into per-env dicts."""
    infos: list[dict[str, Any]] = [{} for _ in range(env_count)]
    for key, column in info.items():
        if (mask := info.get(f"_{key}")) is not None:
            if isinstance(column, dict):
                column = _unbatch_info(column, env_count)
            elif column.ndim == 1:
                column = column.tolist()
            for env_id in np.flatnonzero(mask).tolist():
                infos[env_id][key] = column[env_id]
    return infos


class AgentVecEnv(VecEnv):  # type: ignore[misc]
    """Adapts an `AgentVectorEnv` to Stable-Baselines3's `VecEnv` API.

    Args:
        envs: A vector env with same-step autoreset.

    Attributes:
        envs: The underlying vector env, which has `status`, `snapshot` and `save`.

    Raises:
        UsageError: `envs` has another autoreset mode.
    """

    def __init__(self, envs: AgentVectorEnv) -> None:
        if envs.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise UsageError(
                f'Stable-Baselines3 needs autoreset_mode="same-step", got {envs.autoreset_mode}'
            )
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        """Reset all envs, with any values from `seed` and `set_options`.

        Returns:
            The batch of observations. The infos are in `reset_infos`.
        """
        first = self._options[0]
        if all(options is first or not (options or first) for options in self._options):
            observations, info = self.envs.reset(seed=self._seeds, options=first or None)
            self.reset_infos = _unbatch_info(info, self.num_envs)
        else:
            observations = self._reset_with_per_env_options()
        self._reset_seeds()
        self._reset_options()
        return observations

    def _reset_with_per_env_options(self) -> Any:
        """Reset each env independently. A `reset_mask` would turn absent options into `{}`."""
        driver = self.envs._driver
        driver.run_operation(driver.controller.discard_unread_results())
        resets = {
            env_id: reset_env(driver.controller, env_id, self._seeds[env_id], options or None)
            for env_id, options in enumerate(self._options)
        }
        self.reset_infos = [info for _, info in driver.run_operation(gather(resets)).values()]
        return self.envs.observations()

    def step_async(self, actions: np.ndarray) -> None:
        """Store `actions` for `step_wait`, which sends them."""
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step all envs with the actions from `step_async`.

        Returns:
            The observations, rewards, done flags and infos. A declared fault is a truncation whose
            info has `fault`, and the last valid observation as `terminal_observation`. An algorithm
            does not train on it.
        """
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        infos, dones = _unbatch_info(info, self.num_envs), terminated | truncated
        faults = enumerate(info.get("fault", ()))
        if faulted_ids := [env_id for env_id, fault in faults if isinstance(fault, DeclaredFault)]:
            sb3_internals.mask_transitions(faulted_ids)
        for env_id in np.flatnonzero(dones).tolist():
            # Gymnasium returns the reset's info, with the step's info nested in it.
            self.reset_infos[env_id] = reset_info = infos[env_id]
            reset_info.pop("fault", None)
            infos[env_id] = reset_info.pop("final_info")
            infos[env_id]["terminal_observation"] = reset_info.pop("final_obs")
        for env_info, is_truncated in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            env_info["TimeLimit.truncated"] = is_truncated
        return observations, rewards.astype(np.float32), dones, infos

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the selected envs, in their guests.

        Args:
            method_name: The method's name.
            *args: Its positional arguments.
            indices: The envs to call. None selects all.
            **kwargs: Its keyword arguments.

        Returns:
            One result for each selected env.
        """
        env_ids = list(self._get_indices(indices))
        return list(self.envs.call_on(env_ids, method_name, *args, **kwargs))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return the attribute `attr_name` of each env in `indices`, or of all envs."""
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every env has the attribute `attr_name`."""
        return all(self.env_method("has_wrapper_attr", attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set `attr_name` to `value` in each env in `indices`, or in all envs.

        As in Gymnasium, it is set on the wrapper that has it, not on the outermost wrapper.
        """
        env_ids = list(self._get_indices(indices))
        self.envs.set_attr(attr_name, [value] * len(env_ids), env_ids)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        """Return whether each env in `indices` has a wrapper with the name of `wrapper_class`.

        A guest cannot send a class to the host, so this searches `str(env)`, such as
        `<Monitor<TimeLimit<...`. A subclass of `wrapper_class` does not match.
        """
        wrapper_chains = self.env_method("__str__", indices=indices)
        return [f"<{wrapper_class.__name__}<" in chain for chain in wrapper_chains]

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return each env's frame, or None for each if `render_mode` is not `"rgb_array"`."""
        return self.envs.render() if self.render_mode == "rgb_array" else [None] * self.num_envs

    def close(self) -> None:
        """Close the envs and terminate their guests."""
        self.envs.close()


def make_vec_env(env: Any, num_envs: int | None = None, **options: Any) -> AgentVecEnv:
    """Create isolated envs as a Stable-Baselines3 `VecEnv`, with no `Monitor` wrapper.

    Args:
        env: The env, as for `agentenv.make_vec`.
        num_envs: The number of envs, as for `agentenv.make_vec`.
        **options: The options of `agentenv.make_vec`. `copy_observations` is always true.

    Returns:
        The vector env. Close it to terminate its guests.

    Raises:
        UsageError: `autoreset_mode` is not `"same-step"`.
    """
    # Stable-Baselines3 retains each observation until after the next step.
    options = {"autoreset_mode": "same-step"} | options | {"copy_observations": True}
    envs = make_vec(env, num_envs, **options)
    try:
        return AgentVecEnv(envs)
    except BaseException:
        envs.close()
        raise

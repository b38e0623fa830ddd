"""The attributes that the blocking and the async vector env share with Gymnasium's."""

from functools import cached_property
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from agentenv.errors import ArgumentTypeError, EnvError, ScenarioError
from agentenv.vector.controller import VectorController
from agentenv.vector.env_metadata import get_observation_mode, has_same_layout, list_env_metadata
from agentenv.vector.env_specs import create_isolating_spec

CustomSpaces = tuple[Space[Any], Space[Any]]  # The batched and the single observation space.


def split_observation_mode(options: dict[str, Any]) -> tuple[dict[str, Any], CustomSpaces | None]:
    """Separate a pair of spaces in `observation_mode`, which a scenario or save cannot hold."""
    match options.get("observation_mode", "same"):
        case "same" | "different":
            return options, None
        case (Space() as batched_space, Space() as single_space):
            return options | {"observation_mode": "different"}, (batched_space, single_space)
        case (_, _) as pair:
            raise ArgumentTypeError(f"observation_mode must hold two spaces, got {pair!r:.100}")
        case mode:
            raise ScenarioError(
                "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single "
                f"and batch observation space, actual got {mode}"
            )


class VectorAttributes:
    """The attributes of `gymnasium.vector.VectorEnv`, for the blocking and the async vector env."""

    extra: Any = None
    spec: EnvSpec | None = None

    def __init__(self, controller: VectorController) -> None:
        self._controller = controller
        env_metadata = controller.env_metadata
        self.num_envs = controller.env_count
        self.single_observation_space = env_metadata.observation_space
        self.single_action_space = env_metadata.action_space
        self.action_space = batch_space(env_metadata.action_space, controller.env_count)
        self.autoreset_mode = controller.autoreset_mode
        self.metadata = env_metadata.metadata | {"autoreset_mode": controller.autoreset_mode}
        self.render_mode = env_metadata.render_mode
        self.observation_mode: str | CustomSpaces = get_observation_mode(controller.guest_handles)
        if (
            self.observation_mode == "different"
        ):  # A fork has the metadata of its parent's first env.
            self.single_observation_space = self._env_observation_spaces[0]
        if env_metadata.reward_space is not None:
            self.reward_space = env_metadata.reward_space  # Not batched, as in MO-Gymnasium.

    @cached_property
    def observation_space(self) -> Space[Any]:
        """The batched observation space."""
        # Built on first access, because its bounds take four times the memory of a batch of images.
        if self.observation_mode == "same":
            return batch_space(self.single_observation_space, self.num_envs)
        return batch_differing_spaces(self._env_observation_spaces)

    @cached_property
    def _env_observation_spaces(self) -> list[Space[Any]]:
        if self.observation_mode == "same":
            return [self.single_observation_space] * self.num_envs
        env_metadata = list_env_metadata(self._controller.guest_handles)
        return [metadata.observation_space for metadata in env_metadata]

    def _apply_arguments(
        self, env: Any, options: dict[str, Any], custom_spaces: CustomSpaces | None
    ) -> None:
        """Set the attributes that depend on the arguments of `make_vec`."""
        if isinstance(env, str | EnvSpec):
            self.spec = create_isolating_spec(self._controller.env_metadata.spec, env, options)
        if custom_spaces:
            if not has_same_layout(custom_spaces[1], self.single_observation_space):
                raise EnvError(
                    f"observation_mode has the space {custom_spaces[1]}, whose shape or dtype "
                    f"differs from that of the envs' {self.single_observation_space}"
                )
            self.observation_mode = custom_spaces
            self.observation_space, self.single_observation_space = custom_spaces

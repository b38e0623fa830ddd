"""The steps of an episode so far, which a retry repeats so that the policy gets no second try."""

import pickle
from typing import Any

from xxhash import xxh3_64_intdigest

from agentenv.evaluation.rollout import Policy
from agentenv.vector.arguments import pickle_argument
from agentenv_guest.protocol import values


class ReplayMismatchError(Exception):
    """The env returned other results for the same seed and actions."""


class EpisodeHistory:
    """One policy instance, the actions that it chose, and digests of the results that it saw.

    Attributes:
        has_action_fault: Whether an action of this history may have caused a fault.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.has_action_fault = False
        self._pickled_actions: list[bytes] = []  # The policy may later modify its action in place.
        self._digests: list[int] = []

    @property
    def action_count(self) -> int:
        return len(self._pickled_actions)

    def add_action(self, action: Any) -> None:
        self._pickled_actions.append(pickle_argument(action, "the action"))

    def get_action(self, index: int) -> Any:
        return pickle.loads(self._pickled_actions[index])

    def check_result(self, step_count: int, result: Any) -> None:
        """Record the result after `step_count` steps, or compare it with the recorded one.

        Raises:
            ReplayMismatchError: An earlier attempt had another result.
        """
        digest = xxh3_64_intdigest(values.encode(result))
        if step_count == len(self._digests):
            self._digests.append(digest)
        elif digest != self._digests[step_count]:
            raise ReplayMismatchError

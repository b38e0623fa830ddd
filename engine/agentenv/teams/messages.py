"""Routes messages between agents, inside actions and observations. No message enters a guest."""

import copy
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import spaces
from gymnasium.spaces import Space

from agentenv.errors import UsageError
from agentenv.scenario.team import TeamConfig
from agentenv_guest.protocol.spaces import AnyText

MessageBatch = dict[tuple[str, str], Any]  # One step's messages, by sender and recipient.


class MessageRouter:
    """Extracts messages from senders' actions, and adds them to recipients' observations."""

    def __init__(self, team: TeamConfig, recipients: Mapping[str, list[str]]) -> None:
        self._recipients = {sender: dict.fromkeys(names) for sender, names in recipients.items()}
        self._senders: dict[str, list[str]] = {}
        for sender, names in recipients.items():
            for recipient in names:
                self._senders.setdefault(recipient, []).append(sender)
        self._symbol_count = team.message_symbols
        self._max_length = team.message_length
        self._empty_message = 0 if self._symbol_count else ""
        # A text space has large lookup tables, so it is created once and shallow-copied.
        self._message_space = (
            spaces.Discrete(self._symbol_count + 1)
            if self._symbol_count
            else AnyText(self._max_length)
        )

    def _wrap_space(
        self, key: str, env_space: Space[Any], peers: Iterable[str] | None
    ) -> Space[Any]:
        if not peers:
            return env_space
        message_spaces: list[tuple[str, Space[Any]]] = [
            (peer, copy.copy(self._message_space)) for peer in peers
        ]
        return spaces.Dict([(key, env_space), ("messages", spaces.Dict(message_spaces))])

    def wrap_observation_space(self, agent: str, env_space: Space[Any]) -> Space[Any]:
        return self._wrap_space("observation", env_space, self._senders.get(agent))

    def wrap_action_space(self, agent: str, env_space: Space[Any]) -> Space[Any]:
        return self._wrap_space("action", env_space, self._recipients.get(agent))

    def _validate_message(self, sender: str, message: Any) -> Any:
        if self._symbol_count:
            if isinstance(message, numbers.Integral) and 0 <= int(message) <= self._symbol_count:
                return int(message)
            expected = f"an integer from 0 to {self._symbol_count} (message_symbols)"
        elif isinstance(message, str) and len(message) <= self._max_length:
            return str(message)
        else:
            expected = f"a str of at most {self._max_length:,} characters (message_length)"
        raise UsageError(f"a message from {sender!r} must be {expected}, got {message!r:.80}")

    def unwrap_action(self, sender: str, action: Any, batch: MessageBatch) -> Any:
        """Add the messages in `action` to `batch`, and return the action for the sender's env."""
        if (allowed := self._recipients.get(sender)) is None:
            return action
        match action:
            case {"action": env_action, **rest} if rest.keys() <= {"messages"} and isinstance(
                messages := rest.get("messages", {}), Mapping
            ):
                for recipient, message in messages.items():
                    if recipient not in allowed:
                        raise UsageError(
                            f"{sender!r} may send messages only to {[*allowed]}, not {recipient!r}"
                        )
                    batch[sender, recipient] = self._validate_message(sender, message)
                return env_action
        raise UsageError(
            f'the action of {sender!r} must have the form {{"action": ..., "messages": '
            f"{{{next(iter(allowed))!r}: ...}}}}, got {action!r:.80}"
        )

    def wrap_observation(self, recipient: str, observation: Any, batch: MessageBatch) -> Any:
        """Return `observation` with the recipient's messages from `batch`, if it has senders."""
        if (senders := self._senders.get(recipient)) is None:
            return observation
        messages = {
            sender: batch.get((sender, recipient), self._empty_message) for sender in senders
        }
        return {"observation": observation, "messages": messages}

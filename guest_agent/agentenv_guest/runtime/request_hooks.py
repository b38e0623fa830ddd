"""Lets an adapter add requests to the guest server, and run code around each replayable one."""

from collections.abc import Callable
from typing import Any

from agentenv_guest.protocol.frames import Reply

RequestHandler = Callable[[Any], Reply]  # Takes the raw part of a request.


class RequestHooks:
    """The defaults change nothing. The server sets the attributes.

    Attributes:
        channel_fds: The descriptors from which the server reads, and to which it writes.
        release_channel_in_children: Makes each later child close the channel, as "build" does.
        pack_state: Completes a result of `EnvAdapter.dump_state`, so that "build" can load it.
        list_envs: Returns each env, or None for one that has been dropped.
    """

    channel_fds: tuple[int, int]
    release_channel_in_children: Callable[[], None]
    pack_state: Callable[[bytes], bytes]
    list_envs: Callable[[], list[Any]]

    def create_handler(self, request: list[Any]) -> RequestHandler | None:
        """Return the handler of a control request that the server does not know, if any."""
        return None

    def wrap_handler(self, handler: RequestHandler) -> RequestHandler:
        """Return the function to call instead of a replayable request's `handler`."""
        return handler

    def wrap_step_handler(self, handler: RequestHandler) -> RequestHandler:
        """Like `wrap_handler`, for a step. `wrap_handler` then wraps the result."""
        return handler

    def has_unverifiable_state(self) -> bool:
        """Return whether a replayed request may have left state that the digests do not cover."""
        return False

    def resolve_state(self, state: bytes) -> bytes:
        """Return the state to load, given the one in a "build" request."""
        return state

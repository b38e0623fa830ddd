"""Connects to the agent and the init process of a VM that has booted, resumed or been restored.

After a snapshot, a connection can be lost without a reset. Before Firecracker 1.15 its host port
may be one that the guest still has a socket for, and before 1.16 the guest may accept it just
before it drops all of its connections. Only a timeout detects either case, so the first is short.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack

import anyio

from agentenv.backends.channel import Channel, GuestLost
from agentenv.backends.firecracker.vmm import Vmm
from agentenv_guest.microvm_main import REPORT_PORT, SERVER_PORT

_ENTROPY_BYTES = 64
_MIN_RETRY_DELAY = 0.001
_MAX_RETRY_DELAY = 0.1
FIRST_ATTEMPT_TIMEOUT = 0.25
# The longest timeout of one vsock operation, as a fraction of start_timeout.
ATTEMPT_TIMEOUT_FRACTION = 1 / 12


def _iter_attempt_timeouts(max_timeout: float) -> Iterator[float]:
    """Yield timeouts that double, so that a guest which is only slow gets enough time."""
    timeout = FIRST_ATTEMPT_TIMEOUT
    while timeout < max_timeout:
        yield timeout
        timeout *= 2
    yield max_timeout


async def connect_to_init(vmm: Vmm, timeout: float) -> Channel:
    """Connect to the VM's init process. Raise GuestLost if it refuses, or after `timeout`."""
    for attempt_timeout in _iter_attempt_timeouts(timeout / 2):
        try:
            return await vmm.connect_vsock(REPORT_PORT, attempt_timeout)
        except GuestLost as error:
            if error.fault is None:  # This is not a timeout.
                raise
    raise GuestLost(f"did not accept a connection within {timeout:g} s")


async def connect_to_agent(vmm: Vmm, timeout: float, is_template: bool) -> Channel:
    """Connect to the guest agent, and send it the current time and new entropy.

    This retries until the agent replies, because the first connection after a restore is reset.
    """
    attempt_timeouts = _iter_attempt_timeouts(timeout * ATTEMPT_TIMEOUT_FRACTION)
    attempt_timeout = next(attempt_timeouts)
    remaining_seconds = timeout
    retry_delay = _MIN_RETRY_DELAY
    while remaining_seconds > 0:
        start_time = anyio.current_time()
        try:
            return await _wake_agent(vmm, attempt_timeout, is_template)
        except GuestLost as error:
            has_timed_out = error.fault is not None
        vmm.check_alive()
        await anyio.sleep(retry_delay)
        # Bounded, so that a suspension of this process counts as one attempt.
        remaining_seconds -= min(anyio.current_time() - start_time, attempt_timeout + retry_delay)
        retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
        if has_timed_out:
            attempt_timeout = next(attempt_timeouts, attempt_timeout)
    raise GuestLost(f"did not start within {timeout:g} s.{vmm.output.format_last_lines()}")


async def _wake_agent(vmm: Vmm, timeout: float, is_template: bool) -> Channel:
    channel = await vmm.connect_vsock(SERVER_PORT, timeout)
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        request = ["wake", time.time(), os.urandom(_ENTROPY_BYTES), is_template]
        await channel.request(request, b"", timeout)
        on_failure.pop_all()
    return channel

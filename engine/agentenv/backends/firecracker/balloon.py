"""Returns an idle microVM's free memory to the host, by inflating its balloon and deflating it.

Firecracker discards each page that enters the balloon, and the host allocates it again only when
the guest next writes it. The balloon can therefore be empty at all other times, so it neither
limits a working guest nor appears in a snapshot. Free page reporting is not used, because it also
discards the pages of a guest that is about to reuse them.
"""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import anyio
import anyio.to_thread

from agentenv.backends.channel import Channel, GuestLost
from agentenv.backends.firecracker.agent_connection import ATTEMPT_TIMEOUT_FRACTION, connect_to_init
from agentenv.backends.firecracker.vmm import Vmm
from agentenv.errors import BackendError
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.system.vm_memory import MemoryState

logger = logging.getLogger("agentenv")
_INCREMENT_BYTES = 32 << 20
_PAGE_BYTES = 4096  # The balloon's unit.
# The guest keeps this much above its watermarks. If its usage grows by as much, it is not idle.
_MARGIN_BYTES = 16 << 20
# An inflation dirties the guest kernel's page descriptors, which take 1/64 of its memory.
_MIN_RECLAIM_FRACTION = 1 / 16
_MIN_RECLAIM_BYTES = 32 << 20
_MAX_FREE_BLOCK_COUNT = 8192  # Memory that is more fragmented is compacted first.
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.005, 0.25
_POLL_INTERVAL_FACTOR = 4  # Replying must leave the guest's CPU mostly to the balloon's driver.


def _has_spare_mappings(pid: int) -> bool:
    """Return whether one more increment is certain to keep the VMM within vm.max_map_count.

    In a restored VM each discarded page can add two mappings, and Firecracker panics at the limit.
    """
    mapping_count = Path(f"/proc/{pid}/maps").read_bytes().count(b"\n")
    max_count = int(Path("/proc/sys/vm/max_map_count").read_text())
    return mapping_count + 3 * _INCREMENT_BYTES // _PAGE_BYTES < max_count


class Balloon:
    """The balloon of the VM in `vmm`. `timeout` bounds an inflation, and separately a deflation."""

    def __init__(self, vmm: Vmm, memory_bytes: int, timeout: float) -> None:
        self._vmm, self._memory_bytes, self._timeout = vmm, memory_bytes, timeout
        self._request_timeout = timeout * ATTEMPT_TIMEOUT_FRACTION
        self._min_reclaim_bytes = max(memory_bytes * _MIN_RECLAIM_FRACTION, _MIN_RECLAIM_BYTES)
        # The guest's usage minus the VMM's private memory, when no free page was last resident.
        self._shared_bytes = memory_bytes
        self._poll_interval = _MIN_POLL_INTERVAL

    async def reclaim_memory(
        self, agent_channel: Channel, is_idle: Callable[[], bool], drops_cache: bool
    ) -> None:
        """Implement `Guest.reclaim_memory`. The caller must prevent snapshots meanwhile."""
        if not is_idle() or self._vmm.get_private_bytes() < self._min_reclaim_bytes:
            return
        try:
            channel = await connect_to_init(self._vmm, self._request_timeout)
            with contextlib.closing(channel):  # Closing it continues the agent.
                # A guest that has a runnable thread closes the connection in reply.
                state = await self._request_state(channel, "read_memory")
                if drops_cache:
                    state = await self._request_state(channel, "drop_cache")
                unused_bytes = self._vmm.get_private_bytes() + self._shared_bytes - state.used_bytes
                if unused_bytes < self._min_reclaim_bytes:
                    return
                if state.free_block_count > _MAX_FREE_BLOCK_COUNT:
                    await self._request_state(channel, "compact_memory")
                with agent_channel.suspend_timeouts():
                    await self._cycle_balloon(channel, is_idle)
        except (GuestLost, ProtocolError, BackendError, OSError) as error:
            # The guest's owner detects a failed VM, and a kernel may lack the balloon's driver.
            logger.debug("%s: its memory was not reclaimed: %r", self._vmm.output.name, error)

    async def _request_state(self, channel: Channel, action: str) -> MemoryState:
        start_time = anyio.current_time()
        await channel.send([action], b"", self._request_timeout)
        _, message, _ = await channel.receive(self._request_timeout)
        interval = _POLL_INTERVAL_FACTOR * (anyio.current_time() - start_time)
        self._poll_interval = min(max(interval, _MIN_POLL_INTERVAL), _MAX_POLL_INTERVAL)
        match frames.unpack_message(message):
            case [int(), int(), int(), int()] as fields:
                return MemoryState(*fields)
        raise ProtocolError("a malformed memory state")

    async def _set_target(self, target_bytes: int) -> None:
        await self._vmm.call("PATCH", "/balloon", amount_mib=target_bytes >> 20)

    async def _cycle_balloon(self, channel: Channel, is_idle: Callable[[], bool]) -> None:
        # With the agent stopped, a request that arrives now runs only once the balloon is empty.
        state = await self._request_state(channel, "stop_agent")
        try:
            with anyio.move_on_after(self._timeout):
                await self._inflate_balloon(channel, state, is_idle)
        finally:
            with anyio.CancelScope(shield=True):
                await self._set_target(0)
        with anyio.move_on_after(self._timeout):
            while (await self._request_state(channel, "read_memory")).balloon_bytes:
                await anyio.sleep(self._poll_interval)

    async def _inflate_balloon(
        self, channel: Channel, state: MemoryState, is_idle: Callable[[], bool]
    ) -> None:
        """Grow the balloon until it holds all spare memory, or the guest stops being idle."""
        max_used_bytes = state.used_bytes + _MARGIN_BYTES
        target_bytes = 0
        while is_idle() and state.used_bytes <= max_used_bytes:
            if state.balloon_bytes < target_bytes:
                await anyio.sleep(self._poll_interval)
            else:
                increment_mib = min(state.spare_bytes - _MARGIN_BYTES, _INCREMENT_BYTES) >> 20
                if not (
                    increment_mib > 0
                    and await anyio.to_thread.run_sync(_has_spare_mappings, self._vmm.process.pid)
                ):
                    self._shared_bytes = state.used_bytes - self._vmm.get_private_bytes()
                    return
                target_bytes += increment_mib << 20
                await self._set_target(target_bytes)
            state = await self._request_state(channel, "read_memory")

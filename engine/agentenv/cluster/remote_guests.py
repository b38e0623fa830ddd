"""Implements `Guest` and `Template` in the trainer, by calls to the node that runs them."""

import contextlib
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import anyio

from agentenv.backends.artifacts import ArtifactWriter
from agentenv.backends.base import Guest, Template, TemplateSpec
from agentenv.backends.channel import Channel, GuestLost
from agentenv.backends.output import GuestOutput
from agentenv.cluster.node_actor import FileContents, StopResult
from agentenv.cluster.node_client import NodeClient, NodeLost, id_counter
from agentenv.faults import Fault, FaultKind
from agentenv.network.proxy import EgressProxy
from agentenv.scenario.policy import NetworkPolicy
from agentenv_guest.protocol.frames import FrameReader, RawBytes


class RemoteChannel(Channel):
    """A channel without file descriptors: each read and write is a call to the guest's node."""

    def __init__(self, node: NodeClient, guest_id: int) -> None:
        self.node, self.guest_id = node, guest_id
        self.is_closed = False
        self.reader, self._frames = FrameReader(), deque()
        self.on_traffic: Callable[[], None] = lambda: None
        self.cpu_wait_seconds = 0.0
        # Kept if `read` is cancelled, so that the next `read` gets this call's data.
        self._read_future: Future[Any] | None = None

    def write_nowait(self, buffers: Sequence[RawBytes]) -> int:
        return 0

    async def write_prefix(self, buffers: Sequence[RawBytes], timeout: float) -> int:
        data = b"".join(buffers)
        await self.node.call("write_channel", self.guest_id, data, timeout, timeout=2 * timeout)
        return len(data)

    async def read(self, size_hint: int | None = None) -> bytes:
        self._read_future = self._read_future or self.node.start_call("read_channel", self.guest_id)
        data, has_network_traffic = await self.node.wait_for_result(self._read_future)
        self._read_future = None
        if has_network_traffic:
            self.on_traffic()
        return bytes(data)

    def close(self) -> None:
        self.is_closed = True


class RemoteProcess(NamedTuple):
    """A handle for signalling a guest's process on its node."""

    pid: int
    channel: RemoteChannel

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def send_signal(self, signal_number: int) -> None:
        node = self.channel.node
        with contextlib.suppress(NodeLost):
            node.get_result(node.start_call("signal_guest", self.channel.guest_id, signal_number))


class RemoteGuest(Guest):
    """A guest that runs on a node."""

    channel: RemoteChannel

    def __init__(
        self, node: NodeClient, guest_id: int, pid: int, name: str, spec: TemplateSpec
    ) -> None:
        self.node_id = node.id
        self.channel = RemoteChannel(node, guest_id)
        self.process = RemoteProcess(pid, self.channel)
        self.output = GuestOutput(name, -1)
        self._node, self._guest_id, self._spec = node, guest_id, spec
        self._has_network_access = False

    @classmethod
    async def clone_from_template(
        cls, node: NodeClient, template_id: int, name: str, spec: TemplateSpec
    ) -> Guest:
        guest_id = next(id_counter)
        node.guest_count += 1
        try:
            # Shielded: a cancellation here would leak the guest on the node.
            with anyio.CancelScope(shield=True):
                timeout = 2 * spec.start_timeout
                pid = await node.call("clone_guest", template_id, guest_id, name, timeout=timeout)
        except BaseException:
            node.guest_count -= 1
            raise
        return cls(node, guest_id, pid, name, spec)

    def connect_proxy(self, proxy: EgressProxy) -> None:
        self.channel.on_traffic = proxy.meter.on_traffic
        self._has_network_access = any(proxy.policies.values())
        self._node.start_call("connect_proxy", self._guest_id, proxy.name, proxy.policies)

    async def set_network_policies(self, policies: Mapping[bytes, NetworkPolicy]) -> None:
        self._has_network_access |= any(policies.values())
        with contextlib.suppress(NodeLost):  # The guest's connections were lost with it.
            await self._node.call("set_network_policies", self._guest_id, policies)

    async def list_refused_hosts(self) -> list[str]:
        with contextlib.suppress(NodeLost):
            return list(await self._node.call("list_refused_hosts", self._guest_id))
        return []

    async def get_private_bytes(self) -> int:
        private_bytes: int = await self._node.call("get_private_bytes", self._guest_id)
        return private_bytes

    async def pause(self) -> None:
        await self._node.call("pause_guest", self._guest_id)

    async def resume(self) -> None:
        pid = await self._node.call("resume_guest", self._guest_id)
        self.process = RemoteProcess(pid, self.channel)

    async def create_checkpoint(self) -> Template:
        template_id = next(id_counter)
        checkpoint = RemoteCheckpoint(self._node, template_id, self._spec)
        checkpoint.state = await self._node.call("checkpoint_guest", self._guest_id, template_id)
        return checkpoint

    async def keep_volume(self) -> Template | None:
        template_id = next(id_counter)
        with contextlib.suppress(NodeLost):
            if await self._node.call("keep_volume", self._guest_id, template_id):
                return RemoteCheckpoint(self._node, template_id, self._spec)
        return None

    @staticmethod
    def _write_files(files: FileContents, artifact_writer: ArtifactWriter) -> None:
        for path, data in files:
            with artifact_writer.receive(path, len(data)) as destination:
                if destination:
                    destination.write(data)

    async def poll_files(self, artifact_writer: ArtifactWriter) -> None:
        with contextlib.suppress(NodeLost):
            if await self._node.may_have_files(self._guest_id):
                await self.copy_files(artifact_writer)

    async def copy_files(self, artifact_writer: ArtifactWriter) -> None:
        with contextlib.suppress(NodeLost):
            max_bytes = self._spec.limits.disk_bytes
            timeout = 2 * self._spec.start_timeout
            files = await self._node.call(
                "collect_changed_files", self._guest_id, max_bytes, timeout=timeout
            )
            self._write_files(files, artifact_writer)

    async def stop(self, artifact_writer: ArtifactWriter | None) -> Fault:
        self.channel.close()
        self._node.guest_count -= 1
        max_bytes = self._spec.limits.disk_bytes if artifact_writer else 0
        timeout = 2 * self._spec.start_timeout
        try:
            stop_result: StopResult = await self._node.call(
                "stop_guest", self._guest_id, max_bytes, timeout=timeout
            )
        except NodeLost:
            # The report of its latest traffic may be lost too, so assume traffic if any is allowed.
            fault = Fault(FaultKind.NODE_LOST, "was lost with its node")
            stop_result = StopResult(
                fault, output=b"", files=[], has_network_traffic=self._has_network_access
            )
        self.output.append(stop_result.output)
        if stop_result.has_network_traffic:
            self.channel.on_traffic()
        if artifact_writer:
            self._write_files(stop_result.files, artifact_writer)
        return stop_result.fault


class RemoteCheckpoint(Template):
    """A memory checkpoint. It stays on its guest's node, and its clones run there."""

    def __init__(self, node: NodeClient, template_id: int, spec: TemplateSpec) -> None:
        self._node, self._template_id, self._spec = node, template_id, spec

    async def clone(self, name: str) -> Guest:
        return await RemoteGuest.clone_from_template(
            self._node, self._template_id, name, self._spec
        )

    async def close(self) -> None:
        with contextlib.suppress(GuestLost), anyio.CancelScope(shield=True):
            timeout = self._spec.start_timeout
            await self._node.call("close_template", self._template_id, timeout=timeout)

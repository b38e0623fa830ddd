"""Defines the Ray actor that runs one node's backends, templates, guests, limits and proxies."""

import contextlib
import os
import pickle
import resource
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread

from agentenv.backends.artifacts import ArtifactDirectory, ArtifactWriter
from agentenv.backends.base import Template, TemplateSpec
from agentenv.backends.channel import GuestLost
from agentenv.backends.processes import ResourceUsage
from agentenv.cluster import file_transfer
from agentenv.cluster.batch_forwarder import BatchForwarder, ForwardRequest, NodeGuest
from agentenv.errors import BackendError, CapacityError
from agentenv.faults import Fault
from agentenv.images import store, transfer
from agentenv.images.file_view_builder import build_file_view
from agentenv.network.proxy import EgressProxy
from agentenv.network.streams import TrafficMeter
from agentenv.scenario.policy import NetworkPolicy
from agentenv.scheduler import admission
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.plan import get_host_env_vars
from agentenv.scheduler.provider import BackendRequirements, LocalProvider, open_local_provider
from agentenv.utils import log_setup
from agentenv.utils.text import format_mib

_MIN_AVAILABLE_BYTES = 128 << 20  # A guest is not cloned if less memory is available.
_SETUP_CALL_KEY = 0  # Used instead of a guest id, for calls that concern no guest.
FileContents = list[tuple[str, bytes]]  # (relative path, content)
_RunningCall = tuple[anyio.CancelScope, anyio.Event]  # The event is set when the call ends.


class StopResult(NamedTuple):
    """A stopped guest's exit fault, output tail, changed files and traffic flag."""

    fault: Fault
    output: bytes
    files: FileContents
    has_network_traffic: bool


class NodeActor:
    """Runs guests on one node. `NodeClient` calls its public methods by name.

    The trainer assigns the ids of all guests, templates and forwarders.
    """

    def __init__(self, log_level: str | None) -> None:
        log_setup.configure_logging(log_level)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._provider: LocalProvider
        self._ready_event = anyio.Event()
        self._close_event = anyio.Event()
        self._templates: dict[int, Template] = {}
        self._guests: dict[int, NodeGuest] = {}
        self._running_calls: dict[int, list[_RunningCall]] = defaultdict(list)  # By guest id.
        self._forwarders: dict[int, BatchForwarder] = {}
        self._image_locks = contextlib.ExitStack()  # They are released when the actor exits.

    async def run(self) -> None:
        """Keep the local provider open until `close` is called."""
        async with open_local_provider() as self._provider:
            self._ready_event.set()
            await self._close_event.wait()
            await self._cancel_calls(_SETUP_CALL_KEY)
            for template in reversed(self._templates.values()):
                await template.close()

    async def close(self) -> None:
        self._close_event.set()

    async def handshake(self, trainer_version: str) -> tuple[HostCapacity, int]:
        """Check that the AgentENV versions match, and return the node's capacity and CPU count."""
        if (node_version := version("agentenv-engine")) != trainer_version:
            raise BackendError(
                f"it has AgentENV {node_version}, but the trainer has {trainer_version}. "
                "Install the same version on every node."
            )
        await self._ready_event.wait()
        return self._provider.get_capacity(), self._provider.cpu_count

    @contextlib.contextmanager
    def _track_call(self, call_key: int) -> Iterator[None]:
        """Register the current call, so that `_cancel_calls` can make it raise GuestLost.

        Ray keeps running a call after the trainer has stopped waiting for it.
        """
        scope, finished_event = call = anyio.CancelScope(), anyio.Event()
        self._running_calls[call_key].append(call)
        try:
            with scope:
                yield
                return
        finally:
            finished_event.set()
            self._running_calls[call_key].remove(call)
        raise GuestLost

    async def _cancel_calls(self, call_key: int) -> None:
        while self._running_calls[call_key]:
            scope, finished_event = self._running_calls[call_key][0]
            scope.cancel()
            await finished_event.wait()
        del self._running_calls[call_key]

    # File transfer from the trainer.

    async def has_files(self, paths: list[str], fingerprint: str) -> bool:
        return await anyio.to_thread.run_sync(file_transfer.has_matching_files, paths, fingerprint)

    async def receive_chunk(self, name: str, chunk: bytes) -> None:
        with (self._provider.host.scratch_directory / f"{name}.tar").open("ab") as archive:
            archive.write(chunk)

    async def extract_archive(self, name: str) -> str:
        """Extract the received archive `name`, and return the prefix of the trainer's paths."""
        directory = self._provider.host.scratch_directory / name
        archive_path = directory.with_suffix(".tar")
        await anyio.to_thread.run_sync(file_transfer.extract_archive, archive_path, directory)
        return str(directory)

    async def has_image(self, image_id: str) -> bool:
        return store.find_image(image_id) is not None

    async def list_missing_layers(self, layer_ids: list[str]) -> list[str]:
        return transfer.list_missing_layers(layer_ids)

    async def import_image(self, directory: str) -> None:
        await anyio.to_thread.run_sync(transfer.import_image, Path(directory))

    async def configure_paths(
        self, working_directory: str, import_directories: list[str], private_paths: list[str]
    ) -> None:
        """Set the working directory and `sys.path`, and build the file view for guests."""
        os.chdir(working_directory)
        sys.path[:0] = import_directories
        file_view = build_file_view()
        # The node may share the trainer's file system.
        file_view.private_paths.extend(private_paths)
        self._provider.file_view = file_view

    # Templates and guests.

    async def get_backend_name(self, requirements: BackendRequirements) -> str:
        with self._track_call(_SETUP_CALL_KEY):
            return await self._provider.get_backend_name(requirements)

    async def create_template(
        self, template_id: int, requirements: BackendRequirements, spec: TemplateSpec
    ) -> float:
        """Create a template, and return its `checkpoint_interval`."""
        spec = replace(spec, env_vars=get_host_env_vars() | spec.env_vars)
        with self._track_call(_SETUP_CALL_KEY):
            self._templates[template_id] = await self._provider.create_template(requirements, spec)
        return self._templates[template_id].checkpoint_interval

    async def prepare_image(self, requirements: BackendRequirements, image_id: str) -> None:
        self._image_locks.enter_context(store.StoredImage(image_id).acquire_lock())
        with self._track_call(_SETUP_CALL_KEY):
            await self._provider.prepare_image(requirements, image_id)

    async def close_template(self, template_id: int) -> None:
        if template := self._templates.pop(template_id, None):
            await template.close()

    async def clone_guest(self, template_id: int, guest_id: int, name: str) -> int:
        """Start a guest from a template, and return its pid."""
        if (available_bytes := admission.get_available_memory()) < _MIN_AVAILABLE_BYTES:
            raise CapacityError(
                f"its node has only {format_mib(available_bytes)} of memory available"
            )
        guest = await self._templates[template_id].clone(name)
        self._guests[guest_id] = NodeGuest(guest_id, guest)
        return guest.process.pid

    async def connect_proxy(
        self, guest_id: int, name: str, policies: Mapping[bytes, NetworkPolicy]
    ) -> None:
        if node_guest := self._guests.get(guest_id):
            proxy = EgressProxy(name, policies, TrafficMeter(node_guest.record_traffic))
            self._provider.connect_proxy(node_guest.guest, proxy)

    async def set_network_policies(
        self, guest_id: int, policies: Mapping[bytes, NetworkPolicy]
    ) -> None:
        if node_guest := self._guests.get(guest_id):
            await self._provider.set_network_policies(node_guest.guest, policies)

    async def list_refused_hosts(self, guest_id: int) -> list[str]:
        node_guest = self._guests.get(guest_id)
        return await self._provider.list_refused_hosts(node_guest.guest) if node_guest else []

    async def get_private_bytes(self, guest_id: int) -> int:
        return (await self._provider.get_private_bytes([self._guests[guest_id].guest]))[0]

    async def get_usage(self, guest_ids: list[int]) -> dict[int, ResourceUsage]:
        guests = {
            guest_id: self._guests[guest_id].guest for guest_id in self._guests.keys() & guest_ids
        }
        return dict(zip(guests, await self._provider.get_usage(list(guests.values())), strict=True))

    async def signal_guest(self, guest_id: int, signal_number: int) -> None:
        if node_guest := self._guests.get(guest_id):
            node_guest.guest.process.send_signal(signal_number)

    @contextlib.contextmanager
    def _acquire_guest(self, guest_id: int) -> Iterator[NodeGuest]:
        """Take a guest's channel from its forwarder, for a call from the guest's supervisor."""
        if (node_guest := self._guests.get(guest_id)) is None:
            raise GuestLost
        node_guest.detach_from_forwarder()
        with self._track_call(guest_id):
            yield node_guest

    async def write_channel(self, guest_id: int, data: bytes, timeout: float) -> None:
        with self._acquire_guest(guest_id) as node_guest:
            await node_guest.guest.channel.write(data, timeout)

    async def read_channel(self, guest_id: int) -> tuple[bytes, bool]:
        """Return the next bytes from the guest, and whether it has used the network."""
        with self._acquire_guest(guest_id) as node_guest:
            return await node_guest.guest.channel.read(), node_guest.consume_traffic_flag()

    async def pause_guest(self, guest_id: int) -> None:
        with self._acquire_guest(guest_id) as node_guest:
            await node_guest.guest.pause()

    async def resume_guest(self, guest_id: int) -> int:
        """Resume a paused guest, and return its pid, which may have changed."""
        with self._acquire_guest(guest_id) as node_guest:
            await node_guest.guest.resume()
            return node_guest.guest.process.pid

    async def checkpoint_guest(self, guest_id: int, template_id: int) -> bytes | None:
        """Create a checkpoint, and return its `Template.state`."""
        with self._acquire_guest(guest_id) as node_guest:
            self._templates[template_id] = await node_guest.guest.create_checkpoint()
        return self._templates[template_id].state

    async def keep_volume(self, guest_id: int, template_id: int) -> bool:
        """Register the result of `Guest.keep_volume`, and return whether there is one."""
        if template := await self._guests[guest_id].guest.keep_volume():
            self._templates[template_id] = template
        return template is not None

    @contextlib.contextmanager
    def _capture_files(self, max_bytes: int, files: FileContents) -> Iterator[ArtifactWriter]:
        """Yield a temporary artifact writer. On exit, append what it received to `files`."""
        with tempfile.TemporaryDirectory(dir=self._provider.host.scratch_directory) as directory:
            yield ArtifactWriter(
                ArtifactDirectory(Path(directory), is_announced=True), "guest", max_bytes
            )
            files_root = Path(directory, "files", "guest")
            file_paths = (path for path in files_root.rglob("*") if path.is_file())
            files += [(str(path.relative_to(files_root)), path.read_bytes()) for path in file_paths]

    async def list_guests_with_files(self) -> set[int]:
        return {
            guest_id
            for guest_id, node_guest in self._guests.items()
            if node_guest.guest.may_have_files()
        }

    async def collect_changed_files(self, guest_id: int, max_bytes: int) -> FileContents:
        files: FileContents = []
        with self._capture_files(max_bytes, files) as artifact_writer:
            await self._guests[guest_id].guest.copy_files(artifact_writer)
        return files

    async def stop_guest(self, guest_id: int, max_bytes: int) -> StopResult:
        """Stop a guest, and collect up to `max_bytes` of its files. 0 discards them."""
        node_guest = self._guests.pop(guest_id)
        node_guest.detach_from_forwarder()
        await self._cancel_calls(guest_id)
        files: FileContents = []
        with self._capture_files(max_bytes, files) as artifact_writer:
            fault = await node_guest.guest.stop(artifact_writer if max_bytes else None)
        return StopResult(
            fault, node_guest.guest.output.tail, files, node_guest.consume_traffic_flag()
        )

    # Called by `RayTransport`.

    async def forward_batch(self, pickled_request: bytes) -> bytes:
        """Serve a `ForwardRequest`, and return the pickled `ForwardResponse`.

        Both are pickled explicitly: Ray passes bytes unchanged, and is far slower with other types.
        """
        forwarder_id, *request_fields = pickle.loads(pickled_request)
        if forwarder_id not in self._forwarders:
            self._forwarders[forwarder_id] = BatchForwarder(self._guests)
        response = await self._forwarders[forwarder_id].forward_batch(
            ForwardRequest(*request_fields)
        )
        return pickle.dumps(tuple(response))

    async def close_forwarder(self, forwarder_id: int) -> None:
        if forwarder := self._forwarders.pop(forwarder_id, None):
            await forwarder.close()

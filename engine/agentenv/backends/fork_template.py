"""The template of the sandbox and process backends: a fork server that has done the imports."""

import contextlib
import logging
import math
import os
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from agentenv.backends.base import Guest, Template, TemplateSpec
from agentenv.backends.channel import Channel, GuestLost, get_fault
from agentenv.backends.fork_client import (
    ForkServerClient,
    ForkServerLost,
    closing_fds,
    kill_and_wait,
)
from agentenv.backends.forking import ForkingBackend, TemplateDomain, start_guest
from agentenv.backends.processes import Process
from agentenv.backends.task_volume import TaskVolume
from agentenv.images.tools import build_python_command
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError, ReplyField
from agentenv_guest.system.gpus import FORK_OBSTACLE as GPU_OBSTACLE

logger = logging.getLogger("agentenv")
# Sharing the heap takes about 70 ms once, and saves each guest 2 ms and a third of its memory.
_MIN_GUESTS_TO_SHARE_HEAP = 16


async def create_fork_template(backend: ForkingBackend, spec: TemplateSpec) -> Template:
    template = ForkTemplate(backend, spec)
    await template.ensure_running()
    return template


def _count_entries(directory_fd: int) -> int:
    """Return the number of files and directories under `directory_fd`, at any depth."""
    tree = os.fwalk(dir_fd=directory_fd)
    return sum(len(directories) + len(files) for _, directories, files, _ in tree)


class _ForkServer(NamedTuple):
    client: ForkServerClient
    process: Process
    domain: TemplateDomain


async def _release_domain(domain: TemplateDomain) -> None:
    with anyio.CancelScope(shield=True):
        await domain.release_reference()


class ForkTemplate(Template):
    """A process that forks guests on request. It is restarted if it dies or hangs."""

    def __init__(self, backend: ForkingBackend, spec: TemplateSpec) -> None:
        self._backend, self._spec = backend, spec
        supports_checkpoints = backend.assets.profile.supports_fork_checkpoints
        self.checkpoint_interval = 1.0 if supports_checkpoints else math.inf
        self._warmup_factory = spec.warmup_factory
        self._server: _ForkServer | None = None
        self._fork_count, self._is_heap_shared = 0, False
        self._start_lock = anyio.Lock(fast_acquire=True)

    async def ensure_running(self) -> _ForkServer:
        """Start the template's process if there is none, and return it.

        If the warm-up leaves the process unsafe to fork, start it again without a warm-up.
        """
        async with self._start_lock:
            while self._server is None:
                if obstacles := await self._start():
                    logger.info(
                        "each guest will import the env separately, because constructing it "
                        "leaves the template unsafe to fork: %s",
                        ", ".join(obstacles),
                    )
                    await self.close()
                    self._reduce_preparation()
            return self._server

    def _reduce_preparation(self) -> None:
        """Drop the warm-up, or else the registry, whose modules may use a GPU on import."""
        if self._warmup_factory is not None:
            self._warmup_factory = None
        elif self._spec.registry:
            self._spec = replace(self._spec, registry={})
        else:
            raise GuestLost("cannot be forked, because starting Python initializes a GPU")

    async def _start(self) -> list[str]:
        """Start the process, and return what would make its forks differ from a new process."""
        domain = await self._backend.create_domain(self._spec)
        try:
            return await self._start_in_domain(domain)
        finally:
            if self._server is None:
                await _release_domain(domain)

    async def _start_in_domain(self, domain: TemplateDomain) -> list[str]:
        backend, spec = self._backend, self._spec
        output_drain = backend.host.output_drain
        argv = build_python_command("agentenv_guest.template_main", backend.file_view.python_path)
        argv.append(backend.assets.profile.adapter_name)
        client = ForkServerClient()
        channel, guest_fds = Channel.create_with_pipes()
        output, output_fd = output_drain.open_output("a template")
        with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as on_failure:
            on_exit.callback(channel.close)
            on_failure.callback(client.close)
            with closing_fds(output_fd, client.server_socket.detach(), *guest_fds) as fds:
                process, layer_fd = await backend.start_template(spec, domain, argv, fds)
            on_exit.callback(os.close, layer_fd)
            if self._warmup_factory is not None and backend.assets.profile.runs_user_code:
                on_exit.enter_context(
                    backend.host.limit_enforcer.watch_limits(process, spec.limits)
                )
            initial_entry_count = _count_entries(layer_fd)
            try:
                payload = spec.pack_prepare_payload(self._warmup_factory)
                fields = await channel.request(frames.PREPARE_REQUEST, payload, spec.start_timeout)
                obstacles, _ = await client.send_request(
                    "list_fork_obstacles", timeout=spec.start_timeout
                )
            except (GuestLost, ForkServerLost, ProtocolError) as error:
                await kill_and_wait(process)
                output_drain.close_output(output)
                is_disconnected = type(error) is ForkServerLost or get_fault(error) is None
                if self._warmup_factory is not None and is_disconnected:
                    return ["a crash"]  # A guest that crashes in the same way reports the cause.
                raise GuestLost(f"{str(error) or 'exited'}.{output.format_last_lines()}") from None
            on_failure.pop_all()
            # The reply is the number of new entries that are only logs, which clones do not need.
            new_entry_count = _count_entries(layer_fd) - initial_entry_count
            if fields != [[0, ReplyField.VALUE, new_entry_count]]:
                obstacles.append("written files")
        self._server = _ForkServer(client, process, domain)
        self.process, self._is_heap_shared = process, False
        if self._warmup_factory is None:
            return [GPU_OBSTACLE] if GPU_OBSTACLE in obstacles else []
        return [escape_controls(str(obstacle)) for obstacle in obstacles]

    async def clone(self, name: str) -> Guest:
        return await self.start_guest(self._spec, name, None)

    async def start_guest(self, spec: TemplateSpec, name: str, volume: TaskVolume | None) -> Guest:
        """Start a guest that has the limits of `spec`, and `volume` or else a new one."""
        server = await self.ensure_running()
        try:
            return await self._fork_guest(spec, name, volume, server)
        except ForkServerLost:
            if self._server is server:  # No other task has restarted it.
                logger.warning("a template died or timed out, so it is restarted")
                await self.close()
        try:
            return await self._fork_guest(spec, name, volume, await self.ensure_running())
        except ForkServerLost as error:
            reason = str(error) or "died"
            raise GuestLost(f"could not be forked, because its template {reason}") from None

    async def _fork_guest(
        self, spec: TemplateSpec, name: str, volume: TaskVolume | None, server: _ForkServer
    ) -> Guest:
        self._fork_count += 1
        guest_count = max(self._fork_count, spec.guest_count)
        if guest_count >= _MIN_GUESTS_TO_SHARE_HEAP and not self._is_heap_shared:
            self._is_heap_shared = True
            await server.client.send_request("share_heap", timeout=spec.start_timeout)
        fork = partial(self._backend.fork_template, spec, server.domain, server.client, volume)
        guest = await start_guest(self._backend, spec, name, server.client, fork)
        guest.start_sibling = partial(self.start_guest, spec)
        return guest

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            await kill_and_wait(server.process)
            server.client.close()
            await _release_domain(server.domain)


class SharedTemplate(Template):
    """Forks guests with the limits of `spec` from a process that other templates also use.

    Closing any of them stops the process, and the next clone starts it again.
    """

    def __init__(self, template: ForkTemplate, spec: TemplateSpec) -> None:
        self._template, self._spec = template, spec
        self.checkpoint_interval = template.checkpoint_interval

    async def clone(self, name: str) -> Guest:
        return await self._template.start_guest(self._spec, name, None)

    async def close(self) -> None:
        await self._template.close()

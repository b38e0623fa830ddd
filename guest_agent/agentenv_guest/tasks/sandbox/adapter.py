"""The requests of a sandbox's guest. Those for copies of its files are a task env's."""

import contextlib
import pickle
import resource
from collections.abc import Callable
from functools import cached_property
from typing import Any

from agentenv_guest.network.connections import HostConnector
from agentenv_guest.protocol.frames import Reply, make_value_reply
from agentenv_guest.runtime.request_hooks import RequestHandler
from agentenv_guest.system import fork_server
from agentenv_guest.tasks import RESUME_STATE
from agentenv_guest.tasks.adapter import TaskAdapter
from agentenv_guest.tasks.container.children import RESULT_FD
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.sandbox import calls, networking
from agentenv_guest.tasks.sandbox.event_loop import EventLoop
from agentenv_guest.tasks.sandbox.session import GuestSession
from agentenv_guest.tasks.sandbox.spec import CLONED_STATE, NEW_STATE, SandboxSpec
from agentenv_guest.tasks.sandbox.state import GuestSandbox
from agentenv_guest.tasks.state_transfer import StateTransfer

_MAX_LISTED_PROCESSES = 20


class SandboxRequests(StateTransfer[GuestSandbox]):
    """The resume record stays valid while jobs run, because the state is only the files."""

    _sandbox: GuestSandbox
    _session: GuestSession

    def __init__(self, get_runtime: Callable[[], ContainerRuntime]) -> None:
        super().__init__(get_runtime)
        self.is_recovery_enabled = True
        self.pack_state = lambda state: state
        self.list_envs = lambda: [self._sandbox]

    @cached_property
    def _loop(self) -> EventLoop:
        return EventLoop(lambda: self.channel_fds)

    def _start_disk_timer(self, runtime: ContainerRuntime) -> None:
        """Do nothing: the session checks the disk."""

    def create_handler(self, request: list[Any]) -> RequestHandler | None:
        match request:
            case ["open"]:
                return lambda raw: self._open_sandbox(*pickle.loads(raw))
            case ["run"]:
                return lambda raw: self._run_session()
            case ["open_network"]:
                return lambda raw: self._open_network(pickle.loads(raw))
            case ["stop_programs"]:
                return lambda raw: self._stop_programs()
            case ["read_files" | "write_files"]:
                self._loop.enlarge_channel()
        return super().create_handler(request)

    def _open_sandbox(self, spec: SandboxSpec, state: bytes) -> Reply:
        """Reply with the result of `GuestSession.adopt_processes`."""
        if state == CLONED_STATE:
            self._sandbox.apply_spec(spec)
            networking.open_network(self._sandbox)
            return make_value_reply(self._session.adopt_processes())
        self._prepare_descriptors()
        self._sandbox = GuestSandbox(self._get_runtime(), spec)
        if state == NEW_STATE:
            self._sandbox.create_container(None)
        else:
            self._sandbox.set_state(*pickle.loads(self.resolve_state(state)))
        self._write_resume_record()
        if state == RESUME_STATE and spec.restarts_entrypoint:
            with contextlib.suppress(OSError):  # The sandbox may have removed the program.
                calls.start_entrypoint(self._sandbox)
        self._session = GuestSession(self._sandbox, self._loop)
        return make_value_reply([])

    def _prepare_descriptors(self) -> None:
        self.release_channel_in_children()
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        # Each child replaces this descriptor, so none that it needs may have the number.
        fork_server.replace_with_null([RESULT_FD])

    def _run_session(self) -> Reply:
        """Reply with `GuestSandbox.list_process_names`, once the host suspends the session."""
        self._close_archive()
        if self._session.run():
            self._frozen_state = None
        return make_value_reply(self._sandbox.list_process_names()[:_MAX_LISTED_PROCESSES])

    def _open_network(self, spec: SandboxSpec) -> Reply:
        """Reply with None, or the text of an error."""
        self._sandbox.spec, self._frozen_state = spec, None
        try:
            networking.open_network(self._sandbox)
            self._sandbox.sync_files()
        except OSError as error:
            return make_value_reply(str(error))
        return make_value_reply(None)

    def _stop_programs(self) -> Reply:
        self._sandbox.stop_programs()
        self._sandbox.sync_files()
        return make_value_reply("stopped")


class SandboxAdapter(TaskAdapter):
    """A guest that has no env. The host sends "open" in place of "build"."""

    supports_cancellation = False

    def __init__(self, connect_to_host: HostConnector) -> None:
        super().__init__(connect_to_host)
        self.request_hooks = SandboxRequests(lambda: self._runtime)

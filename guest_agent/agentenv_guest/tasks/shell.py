"""Shell-v0: each action is a command for a persistent bash, optionally graded as a Harbor task."""

import os
import stat
from typing import TYPE_CHECKING, Any

from agentenv_guest.system import file_tree, shared_directories
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import LOG_DIRECTORIES
from agentenv_guest.tasks.base import (
    MAX_ACTION_LENGTH,
    MAX_TEXT_LENGTH,
    BrokenTaskError,
    CaptureFiles,
    EpisodeResult,
    Observation,
    TaskEnv,
)
from agentenv_guest.tasks.bash import BashSession
from agentenv_guest.tasks.bash_state import ShellState
from agentenv_guest.tasks.compose import create_services
from agentenv_guest.tasks.container import archive_stream
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.git_indexes import refresh_git_indexes
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.usage import has_ipc_objects
from agentenv_guest.tasks.container.writable_layer import (
    NO_FILES,
    ContainerFiles,
    FrozenFiles,
    KeptFiles,
)
from agentenv_guest.tasks.fields import DiscreteField, TextField
from agentenv_guest.tasks.harbor.episode import EpisodeProgress, HarborEpisode
from agentenv_guest.tasks.harbor.trial import Trial
from agentenv_guest.tasks.shell_actions import parse_shell_action
from agentenv_guest.tasks.spec import TaskEnvSpec

if TYPE_CHECKING:
    from agentenv_guest.tasks.compose.group import ServiceGroup
    from agentenv_guest.tasks.mcp.client import McpClient


def _append_notes(output: str, notes: list[str]) -> str:
    separator = "\n" if notes and output and not output.endswith("\n") else ""
    return output + separator + "".join(f"[{note}]\n" for note in notes)


class ShellEnv(TaskEnv):
    _bash: BashSession
    _episode: HarborEpisode | None = None  # None without a Harbor task.
    _services: ServiceGroup | None = None  # None without a Compose file.
    # Whether something other than a step has changed the container since the episode started.
    _is_modified = False
    _checked_shell_state: ShellState | None = None  # While it is current, no program has run.

    def __init__(self, env_spec: TaskEnvSpec, runtime: ContainerRuntime) -> None:
        super().__init__(
            env_spec,
            runtime,
            {"exit_code": DiscreteField(256), "output": TextField(MAX_TEXT_LENGTH)},
        )
        self._mcp_clients: dict[str, McpClient] = {}

    def _create_session(
        self, files: ContainerFiles = None, progress: Any = None, with_services: bool = True
    ) -> None:
        container, user = self.replace_container(files), None
        if self.task.details:
            if with_services and not self.is_done:
                self._services = create_services(container, self.task, files)
            self._episode = HarborEpisode(
                Trial(self.task, container, self._services),
                EpisodeProgress.load(progress),
                self._discard_container,
            )
            user = self._episode.get_agent_user()
        self._bash = BashSession(container, self.settings["max_output"], user)

    def _discard_container(self) -> Container:
        episode = self._episode
        self._create_session(with_services=False)
        self._episode = episode
        return self.container

    def start_episode(self) -> Observation:
        self._create_session()
        if self._episode:
            self.container.make_world_writable_directories(LOG_DIRECTORIES)
        try:
            if self._services:
                self._services.mount_volumes()
        except OSError as error:
            raise BrokenTaskError(self.task, f"a volume cannot be mounted: {error}") from None
        try:
            self._bash.start()
        except OSError as error:
            message = f"bash cannot be started in its image: {error}"
            raise BrokenTaskError(self.task, message) from None
        instruction = self._episode.start() if self._episode else ""
        # A second run of a setup script may write other files. A service can only be started again.
        has_run_setup = self.container.process_start_count > 1
        self._is_modified = has_run_setup and not self.has_background_processes()
        return {"exit_code": 0, "output": instruction}

    def get_reset_info(self) -> dict[str, Any]:
        servers = self.task.details.get("mcp_servers")
        return {"mcp_servers": servers} if servers else {}

    def stop_programs(self) -> None:
        super().stop_programs()
        if self._services:
            self._services.close_sidecars()

    def _submit_step(self) -> tuple[Observation, EpisodeResult | None]:
        if self._episode is None:
            return {"exit_code": 0, "output": ""}, EpisodeResult(0.0, "there is no task")
        if result := self._episode.submit_step():
            return {"exit_code": 0, "output": ""}, result
        self._bash.switch_user(self._episode.get_agent_user())
        self.clock.start(0.0)  # As in Harbor, each of a task's steps has its own timeout.
        return {"exit_code": 0, "output": self._episode.read_instruction()}, None

    def apply_action(self, action: Any) -> tuple[Observation, EpisodeResult | None]:
        command, timeout = parse_shell_action(action)
        if command.strip() == "submit":
            return self._submit_step()
        if len(command) > MAX_ACTION_LENGTH:
            output, exit_code = "", 126
            notes = [f"a command may have {MAX_ACTION_LENGTH:,} characters"]
        else:
            output, exit_code, notes = self._bash.run(command, *self._choose_timeout(timeout))
            notes += self.container.describe_reached_limits(exit_code, output)
        return {"exit_code": exit_code, "output": _append_notes(output, notes)}, None

    def _choose_timeout(self, action_timeout: float | None) -> tuple[float, str]:
        """Return the timeout of the next command, and the note to add if it expires."""
        timeout = action_timeout or self.settings["command_timeout"]
        if (remaining_seconds := self.clock.get_remaining_seconds()) < timeout:
            return remaining_seconds, self.clock.describe_timeout()
        name = "timeout" if action_timeout else "command_timeout"
        return timeout, f"stopped after {timeout:g} s ({name})"

    def get_episode_timeout(self) -> float | None:
        if self._episode and "episode_timeout" not in self.settings:
            return self._episode.current_step.agent_timeout
        return super().get_episode_timeout()

    def handle_episode_timeout(
        self, observation: Observation
    ) -> tuple[Observation, EpisodeResult | None]:
        """Grade the task's current step. As in Harbor, a later step still gets its own time."""
        submission, result = self._submit_step()
        return observation | {"output": observation["output"] + submission["output"]}, result

    def grade_episode(self) -> EpisodeResult:
        while (result := self._submit_step()[1]) is None:
            pass  # As after an agent timeout in Harbor, the remaining steps are graded too.
        return result

    def get_filesystem_digest(self, max_seconds: float) -> int:
        if self.is_done or not self.step_count:
            return 0
        # With background processes, only a replay can recover or copy the container.
        has_processes = len(self.container.usage.last_listed_pids) > 1
        return self.container.filesystem_digest.compute_digest(max_seconds, may_burst=has_processes)

    def has_background_processes(self) -> bool:
        pids = self._container.usage.list_running_pids() if self._container else ()
        return self.has_running_services() or (bool(pids) and len(pids) > self._bash.has_process())

    def check_restorable(self) -> None:
        self._bash.check_restorable()

    def has_cheap_state(self) -> bool:
        return not (self.step_count or self._is_modified or self.has_running_services())

    def get_episode_state(self, capture_files: CaptureFiles, include_processes: bool) -> Any:
        if self._container is None:
            return None
        if self.has_cheap_state():
            return super().get_episode_state(capture_files, include_processes)
        if include_processes and self.has_running_services():
            raise CheckpointError(
                "the state of its Compose services "
                f"({', '.join(self.container.service_containers)}) can be neither stored nor "
                "verified. include_processes=False copies their files, and starts them again"
            )
        try:
            shell_state = self._bash.get_state(include_processes)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. include_processes=False copies it without that"
            ) from None
        if include_processes and shell_state is not self._checked_shell_state:
            if has_ipc_objects():
                raise CheckpointError("the container has System V IPC objects")
            self._checked_shell_state = shell_state
        progress = self._episode and self._episode.progress.dump()
        return capture_files(self.container), shell_state and tuple(shell_state), progress

    def set_episode_state(self, state: Any) -> None:
        if state is None:
            super().set_episode_state(state)
            return
        files, shell_state, *progress = state  # Release 1 stored no progress.
        if isinstance(files, KeptFiles | FrozenFiles):
            self._create_session(files, *progress)
            refresh_git_indexes(self.container, self.container.list_stale_git_indexes(files))
        else:
            self._create_session(NO_FILES, *progress)
            chunks = [files] if files else self._runtime.archive_spool.take_chunks()
            archive_stream.apply_archive(self.container, chunks)
        self._is_modified = True
        if self._services:
            self._services.mount_volumes()
            if self.has_running_services():
                self._services.start()
        if shell_state:
            self._bash.restore(ShellState(*shell_state))

    def close(self) -> None:
        self._is_modified = False
        self._episode = self._services = None
        self._mcp_clients.clear()
        super().close()

    def _resolve_path(self, path: str) -> str:
        return os.path.join(self.container.spec.working_directory, path)

    # The host invokes the methods below by name, through `call`, and journals store those names.
    # They act inside the container, and relative paths start at its working directory.

    def put_tree(self, path: str, entries: list[file_tree.TreeEntry], owner: str = "root") -> None:
        self._is_modified = True
        self.container.write_tree(self._resolve_path(path), entries, owner)

    def get_tree(self, path: str) -> Any:
        if self._episode and (entries := self._episode.get_verifier_tree(self._resolve_path(path))):
            return entries
        return self.container.call_as_root(
            file_tree.read_tree, self._resolve_path(path), file_tree.MAX_BYTES
        )

    def put_file(self, path: str, data: str | bytes, mode: int = 0o644) -> None:
        """Write a file that belongs to the agent's user, creating its parent directories.

        Args:
            path: The path in the container.
            data: The contents. A str is encoded as UTF-8.
            mode: The permission bits.

        Raises:
            OSError: The file cannot be written.
        """
        contents = data.encode() if isinstance(data, str) else data
        self.put_tree(path, [(".", stat.S_IFREG | mode, contents)], self.container.spec.user)

    def get_file(self, path: str) -> bytes:
        """Read a regular file.

        Args:
            path: The path in the container.

        Returns:
            The file's contents.

        Raises:
            OSError: `path` does not exist, or is not a regular file.
        """
        match self.get_tree(path):
            case [[_, mode, bytes(data)]] if stat.S_ISREG(mode):
                return data
        raise OSError(f"{path} is not a file")

    def list_changed_files(self) -> list[str]:
        """Return the sorted paths of the files that the episode has written or deleted."""
        return list(self.container.call_with_changes(lambda changes: sorted(changes.iter_paths())))

    def read_service_log(self, name: str) -> str:
        """Return the last 64 KiB of a Compose service's stdout and stderr, during an episode."""
        if name not in (services := self._services.services if self._services else {}):
            raise ValueError(f"the running services are {list(services)}, got {name!r:.100}")
        return services[name].read_log()

    def _get_mcp_client(self, server_name: str) -> McpClient:
        from agentenv_guest.tasks.mcp.client import McpClient

        servers = {server["name"]: server for server in self.task.details.get("mcp_servers", ())}
        if server_name not in servers:
            raise ValueError(
                f"the task's MCP servers are {list(servers)}, got {server_name!r:.100}"
            )
        if self.is_done or self._episode is None:
            raise RuntimeError("the episode has ended, so call reset()")
        self._is_modified = True
        if server_name not in self._mcp_clients:
            user = self._episode.get_agent_user()
            self._mcp_clients[server_name] = McpClient(servers[server_name], self.container, user)
        return self._mcp_clients[server_name]

    def list_mcp_tools(self, server_name: str) -> list[Any]:
        """Return the tools of one of the task's MCP servers, as its `tools/list` describes them."""
        return self._get_mcp_client(server_name).list_tools(self.settings["command_timeout"])

    def call_mcp_tool(
        self, server_name: str, tool_name: str, arguments: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return the result of a `tools/call`. If the call fails, its `isError` is True."""
        client = self._get_mcp_client(server_name)
        return client.call_tool(tool_name, arguments or {}, self.settings["command_timeout"])

    def read_shared(self, *arguments: Any) -> Any:
        return self.container.call_as_root(shared_directories.read_if_changed, *arguments)

    def write_shared(self, *arguments: Any) -> None:
        self._is_modified = True
        self.container.call_as_root(shared_directories.apply_changes, *arguments)

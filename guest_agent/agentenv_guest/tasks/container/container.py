"""The container that runs a task's processes on an image, isolated from the guest server.

It has its own mount, PID, network, IPC and UTS namespaces. The guest server owns them and stays in
the last three, so the container's processes cannot reconfigure any of them.
"""

import contextlib
import mmap
import os
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

from agentenv_guest.system import GPU_DEVICES_VAR, file_tree, linux
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.container import children, process_setup, root_filesystem, writable_layer
from agentenv_guest.tasks.container.capture import OutputCapture
from agentenv_guest.tasks.container.changes import ContainerChanges
from agentenv_guest.tasks.container.children import RESULT_FD, ContainerProcess
from agentenv_guest.tasks.container.disk_limit import DiskLimit
from agentenv_guest.tasks.container.filesystem_digest import FilesystemDigest
from agentenv_guest.tasks.container.network import ContainerNetwork
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.usage import ContainerUsage
from agentenv_guest.tasks.container.writable_layer import (
    ContainerFiles,
    DiskUsage,
    FrozenFiles,
    GitIndexes,
    KeptFiles,
    WritableLayer,
)
from agentenv_guest.tasks.spec import ContainerSpec, TaskEnvSpec

# An archive may use 1/6 of memory_mb, because several copies exist while it is sent to the host.
_ARCHIVE_MEMORY_DIVISOR = 6


class Container:
    """The namespaces, root filesystem and processes of one task.

    Attributes:
        captures: The open output pipes. Every wait reads them, or their writers would block.
        env_vars: The environment of new processes, including the proxy settings.
        max_transfer_bytes: The most file data that may be copied out through memory.
        exit_stack: Callbacks that `close` runs after it has killed the processes.
        service_containers: The other Compose services by name, which close with this container.
    """

    root: root_filesystem.RootFds

    def __init__(
        self,
        runtime: ContainerRuntime,
        spec: ContainerSpec,
        env_spec: TaskEnvSpec,
        files: ContainerFiles = None,
        directory_name: str | None = None,
    ) -> None:
        """Create the container, with an earlier container's `files` or else the image's.

        `directory_name` is the name for a new directory in the volume. It is random by default.
        """
        self.runtime = runtime
        self.spec = spec
        self.env_spec = env_spec
        self._limits = env_spec.limits
        self.max_transfer_bytes = (self._limits.memory_mb << 20) // _ARCHIVE_MEMORY_DIVISOR
        self._grader_userns_fd, self.agent_userns_fd = runtime.get_user_namespaces(
            env_spec.limits.max_processes
        )
        self._processes: list[ContainerProcess] = []  # The first is the init process.
        self.captures: set[OutputCapture] = set()
        self.process_start_count = 0
        self._is_proc_mounted = False
        self.network = ContainerNetwork(self)
        self.env_vars = spec.env_vars
        self._prepare_mounts: Callable[[], dict[str, str]] = dict
        if GPU_DEVICES_VAR in os.environ and spec.max_gpus != 0:
            from agentenv_guest.tasks.container import gpu_mounts

            self.env_vars = gpu_mounts.add_env_vars(spec.env_vars)
            self._prepare_mounts = lambda: gpu_mounts.mount_gpus(spec.max_gpus)
        self.exit_stack = contextlib.ExitStack()
        self.service_containers: dict[str, Container] = {}
        self._layer = WritableLayer(runtime, env_spec, files, directory_name)
        self.directory_name = self._layer.directory_name
        self.frozen_layers, self.can_freeze = self._layer.frozen_layers, self._layer.can_freeze
        self._is_on_host_disk = bool(self._layer.directory_name) and not runtime.is_microvm
        self._layer_removal = contextlib.ExitStack()
        self._layer_removal.callback(self._layer.remove)
        try:
            self._create_namespaces(files)
            self.network.start_forwarders(is_new=files is None)
            if isinstance(files, FrozenFiles):
                writable_layer.restore_hard_links(self.root.view_fd, files.hard_links)
            elif files is None and spec.files:
                self.write_tree(spec.working_directory, file_tree.read_tree(spec.files), spec.user)
        except BaseException:
            self.close()
            raise

    @property
    def root_fd(self) -> int:
        """The root directory. Symlinks below it can lead to the guest's own files."""
        return self.root.root_fd

    def own_fd(self, fd: int) -> int:
        """Return `fd`, and close it when the container closes."""
        self.exit_stack.callback(os.close, fd)
        return fd

    def _create_namespaces(self, files: ContainerFiles) -> None:
        runtime = self.runtime
        linux.enter_empty_namespaces(linux.SANDBOX_NAMESPACES & ~os.CLONE_NEWNS)
        if self.spec.hostname:
            socket.sethostname(self.spec.hostname)
        linux.write_kernel_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        with contextlib.suppress(OSError):  # On older kernels only the host's root can set it.
            # System V shared memory outlives the process that the memory limit would kill.
            page_count = (self._limits.memory_mb << 20) // 4 // mmap.PAGESIZE
            linux.write_kernel_file("/proc/sys/kernel/shmall", str(page_count))
        image_fd = self.own_fd(runtime.open_image(self.spec.image))
        self.root = root = root_filesystem.create_root(
            runtime,
            self.spec,
            self._layer,
            files is None,
            self.own_fd,
            self.env_spec.revision,
            self._prepare_mounts,
        )
        self.usage = ContainerUsage(runtime, self.env_spec, root)
        self.exit_stack.callback(self.usage.close)
        self.changes = ContainerChanges(
            root.view_fd, root.upper_fd, image_fd, bool(self.frozen_layers)
        )
        layered_changes = self.changes if self.frozen_layers else None
        self.filesystem_digest = FilesystemDigest(
            root.upper_fd, image_fd, runtime.root_uid, layered_changes
        )
        self.disk_limit = DiskLimit(
            root,
            self.changes,
            self.usage,
            self._limits.disk_mb << 20,
            files.disk_usage if files else None,
            self._is_on_host_disk,
        )
        runtime.disk_checks.add(self.disk_limit)
        self.exit_stack.callback(runtime.disk_checks.discard, self.disk_limit)
        self._processes.append(ContainerProcess(linux.start_init_process(runtime.pid_namespace_fd)))

    def enter_namespaces(self) -> contextlib.AbstractContextManager[None]:
        """Run a block in the container's network namespace, which the guest server is in."""
        return contextlib.nullcontext()

    def replace_spec(self, spec: ContainerSpec, env_spec: TaskEnvSpec) -> None:
        """Apply other defaults for new processes. The limits must be the same."""
        self.spec, self.env_spec = spec, env_spec
        self.env_vars = self.env_vars | spec.env_vars

    def _fork_child(
        self, target: Callable[[], Any], in_pid_namespace: bool
    ) -> tuple[ContainerProcess, Any]:
        """Run `target` in a child in the container's mount and, optionally, PID namespace."""

        def run_in_container() -> Any:
            linux.write_kernel_file("/proc/self/oom_score_adj", "1000")
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
            linux.setns(self.root.mount_namespace_fd, os.CLONE_NEWNS)
            if in_pid_namespace and not self._is_proc_mounted:
                linux.mount_proc()
            return target()

        init_pidfd = self._processes[0].pidfd if in_pid_namespace else None
        return children.fork_child(run_in_container, init_pidfd, self.runtime.pid_namespace_fd)

    def call_as_root(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, called in a child as the container's root user.

        The child has the container's root directory, so the agent's symlinks cannot escape it.
        """

        def call_function() -> Any:
            process_setup.drop_privileges(self.agent_userns_fd, "root")
            return [function(*arguments)]  # The list distinguishes None from no result.

        process, value = self._fork_child(call_function, in_pid_namespace=False)
        if (exit_code := process.kill_and_reap()) and value is None:
            raise OSError(f"the container's helper process was killed by signal {exit_code - 128}")
        return value[0]

    def start_helper(
        self, function: Callable[[], object], user: str, fds: dict[int, int]
    ) -> ContainerProcess:
        """Start `function` in a child as `user`, with only `fds` open, or raise OSError.

        As for `call_as_root`, the container's processes can neither see nor signal the child.
        """

        def run_function() -> None:
            process_setup.drop_privileges(self.agent_userns_fd, user)
            linux.keep_only_fds(fds)  # This closes `RESULT_FD`, as an exec would.
            function()
            os._exit(0)

        process, _ = self._fork_child(run_function, in_pid_namespace=False)
        self._processes.append(process)
        return process

    def call_with_changes(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like `call_as_root`, with a `ContainerChanges` as the first argument."""
        return self.call_as_root(function, self.changes, *arguments)

    def write_tree(self, path: str, entries: list[file_tree.TreeEntry], owner: str) -> None:
        """Write `entries` at `path` and chown them to `owner`, except for existing directories."""

        def write_entries() -> None:
            account = process_setup.find_account(owner)
            entry_paths = (os.path.normpath(os.path.join(path, name)) for name, *_ in entries)
            new_paths = [entry_path for entry_path in entry_paths if not os.path.isdir(entry_path)]
            file_tree.write_tree(path, entries)
            for new_path in new_paths:
                os.lchown(new_path, account.uid, account.gid)

        self.call_as_root(write_entries)

    def start_process(
        self, process_spec: ProcessSpec, pre_exec: Callable[[], object] | None = None
    ) -> ContainerProcess:
        """Start a process in the container, or raise OSError.

        `pre_exec` runs first in the child, with the guest server's privileges.
        """

        def exec_process() -> None:
            if pre_exec:
                pre_exec()
            user = self.spec.user if process_spec.user is None else process_spec.user
            userns_fd = self._grader_userns_fd if process_spec.is_grader else self.agent_userns_fd
            account = process_setup.drop_privileges(userns_fd, user)
            default_fds = dict.fromkeys(range(3), os.open(os.devnull, os.O_RDWR))
            fds = {**default_fds, **process_spec.fds, **process_spec.open_fds()}
            linux.keep_only_fds({**fds, RESULT_FD: RESULT_FD})
            os.set_inheritable(RESULT_FD, False)
            process_setup.reset_process_attributes(self._limits.max_processes)
            os.chdir(process_spec.working_directory or self.spec.working_directory)
            process_spec.before_exec()
            env_vars = {"HOME": account.home, **self.env_vars, **(process_spec.env_vars or {})}
            os.execvpe(process_spec.argv[0], process_spec.argv, env_vars)

        try:
            process, _ = self._fork_child(exec_process, in_pid_namespace=True)
        finally:
            self._is_proc_mounted = self._is_proc_mounted or self.usage.open_proc()
        self._processes.append(process)
        self.process_start_count += 1
        return process

    def mount_proc(self) -> None:
        """Mount /proc now. Otherwise the first process does."""
        if not self._is_proc_mounted:
            self._fork_child(tuple, in_pid_namespace=True)[0].kill_and_reap()
            self._is_proc_mounted = self.usage.open_proc()

    def remove_process(self, process: ContainerProcess) -> int:
        """Kill and reap `process`, and return its exit code."""
        if process in self._processes:
            self._processes.remove(process)
        return process.kill_and_reap()

    def kill_processes(self) -> None:
        """Kill every process except init, or raise OSError. The files remain."""

        def kill_all() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)

        if self._is_proc_mounted:  # Otherwise no process has been started.
            # Only kill(-1) is atomic, but a surviving process could stop the child that calls it.
            self.usage.send_signal(self.usage.list_pids(), signal.SIGKILL)
            self._fork_child(kill_all, in_pid_namespace=True)[0].kill_and_reap()

    def make_world_writable_directories(self, paths: tuple[str, ...]) -> None:
        """Create `paths`. This follows symlinks, so call it only before any process has run."""
        with self.runtime.leave_mount_namespace():
            linux.setns(self.root.mount_namespace_fd, os.CLONE_NEWNS)
            for path in paths:
                root_filesystem.make_directories(path, self.runtime.root_uid, 0o777)

    def set_last_pid(self, pid: int) -> None:
        process, _ = self._fork_child(
            lambda: process_setup.write_last_pid(pid), in_pid_namespace=True
        )
        process.kill_and_reap()

    def create_log_file(self) -> int:
        """Return the fd of an unnamed file that counts toward disk_mb but is not in the overlay."""
        flags = os.O_TMPFILE | os.O_RDWR | os.O_APPEND
        log_fd = self.own_fd(os.open(".", flags, dir_fd=self.root.directory_fd))
        os.fchmod(log_fd, 0o666)
        return log_fd

    def describe_reached_limits(self, exit_code: int, output: str) -> list[str]:
        """Return an observation note for each limit that a just-finished program has reached.

        Raises:
            OSError: The host's disk is nearly full.
        """
        self.disk_limit.check(is_command_running=False)
        self.disk_limit.raise_if_host_is_full()
        return self.usage.describe_reached_limits(exit_code, output, self.disk_limit.is_full())

    def is_crowding_others(self) -> bool:
        """Return whether the files take memory or drive space that a second container needs."""
        disk = os.fstatvfs(self.root.directory_fd)
        used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        return not self._is_on_host_disk and used_bytes > self.max_transfer_bytes

    def _get_disk_usage(self) -> DiskUsage:
        return self.disk_limit.max_used_bytes, self.disk_limit.start_ns

    def describe_kept_files(self) -> KeptFiles:
        """Return what a new guest needs to continue with these files, or raise CheckpointError."""
        if (directory_name := self._layer.directory_name) is None:
            raise CheckpointError("files that are in memory")
        return KeptFiles(directory_name, self.frozen_layers, self._get_disk_usage())

    @contextlib.contextmanager
    def freeze_files(self) -> Iterator[FrozenFiles]:
        """Close the container, and yield its files. The block must mount them again."""
        root, disk_usage = self.root, self._get_disk_usage()
        hard_links, git_indexes, paths = writable_layer.scan_layer(
            root.upper_fd, self.runtime.root_uid
        )
        if git_indexes and not writable_layer.has_copied_up_file(
            root.view_fd, root.upper_fd, paths
        ):
            git_indexes = []
        with self._layer_removal.pop_all():
            self.close()
            yield FrozenFiles(self._layer.freeze(), hard_links, git_indexes, disk_usage)

    def list_stale_git_indexes(self, files: KeptFiles | FrozenFiles) -> GitIndexes:
        """Return the indexes whose files may have new inode numbers in this container."""
        if isinstance(files, FrozenFiles):
            return files.stale_git_indexes
        if self.can_freeze:  # Only root's overlay records where a file was copied up from.
            return []
        return writable_layer.scan_layer(self.root.upper_fd, self.runtime.root_uid).git_indexes

    def close(self) -> None:
        # Killing init kills all other processes, but init exits only after they have been reaped.
        if self._processes:
            self._processes[0].send_signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().kill_and_reap()
        while self.captures:
            self.captures.pop().close()
        self.exit_stack.close()
        self._layer_removal.close()

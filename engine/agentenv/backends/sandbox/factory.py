"""The sandbox factory: a fork server that creates each guest's namespaces and root file system.

It never runs env code. For each template it forks a copy of itself into a domain: a new user
namespace, and a new PID namespace of which the copy is PID 1. That copy creates the template and,
in nested namespaces, its guests. So a template has no access to another template's guests.
"""

import contextlib
import errno
import os
import signal
import socket
import sys
from typing import NoReturn

from agentenv.backends import seccomp
from agentenv.backends.sandbox.staging import CopyLimitExceeded, MountSpec, StagedMount, StagingRoot
from agentenv.images import id_mapping
from agentenv.images.assets import GpuAssets
from agentenv.images.file_view import FileView
from agentenv.images.id_mapping import HOST_ID_UNDER_ROOT
from agentenv_guest.protocol import frames
from agentenv_guest.system import fork_server, import_guard, linux, namespaces
from agentenv_guest.system.fork_server import CONTROL_FD, HandlerResult
from agentenv_guest.tasks import VOLUME_DIRECTORY

_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)


def _fork_into_pid_namespace() -> None:
    """Fork, and return in the child, as PID 1 of a new PID namespace. The parent waits for it."""
    linux.unshare(os.CLONE_NEWPID)
    if pid := os.fork():
        os.close(CONTROL_FD)
        os.waitpid(pid, 0)
        os._exit(0)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)


def _enter_nested_user_namespace(is_root: bool, for_tasks: bool) -> None:
    """Enter a new user namespace. It locks the staged mounts, so none can be made writable."""
    if for_tasks and is_root:
        id_mapping.become_root()
    elif for_tasks:
        linux.become_root_of(linux.create_user_namespace(linux.write_identity_maps))
    elif is_root:
        # Keep CAP_SYS_ADMIN for one more call: some hosts let only root create user namespaces.
        linux.prctl(linux.PR_SET_KEEPCAPS, 1)
        with linux.detect_refusal(f"change to user id {HOST_ID_UNDER_ROOT}"):
            linux.become_user(HOST_ID_UNDER_ROOT, HOST_ID_UNDER_ROOT)
        linux.set_capabilities(1 << linux.CAP_SYS_ADMIN)
    # A change of user resets both of these attributes.
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    if not for_tasks:
        linux.enter_user_namespace(0)


def _mount_writable_overlay(lower_directory: str, layer_name: str, mount_point: str) -> None:
    upper_directory = f"/layer/{layer_name}"
    os.mkdir(upper_directory)
    namespaces.mount_overlay(lower_directory, upper_directory, mount_point, linux.MS_NOSUID)


class SandboxFactory:
    """The factory's request handlers.

    Args:
        mounts: The mounts of each sandbox, in the order in which to mount them.
        source_layers: The mount points that get a writable layer, by the name of that layer.
        working_directory: The guests' working directory.
        sleep_path: The `sleep` binary, which serves as each sandbox's init process.
        guest_filter: The BPF filter that a guest loads in its sandbox, or None for a task's guest.
    """

    def __init__(
        self,
        mounts: list[StagedMount],
        source_layers: dict[str, str],
        working_directory: str,
        sleep_path: str,
        guest_filter: bytes | None,
    ) -> None:
        self._mounts = mounts
        self._layer_names = {mount_point: name for name, mount_point in source_layers.items()}
        self._working_directory = working_directory
        self._sleep_path = sleep_path
        self._guest_filter = guest_filter
        self._open_own_namespaces()

    def _open_own_namespaces(self) -> None:
        self._staging_namespace_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._pid_namespace_fd = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def serve(self, control_socket: socket.socket) -> None:
        """Handle requests until the host closes `control_socket`."""
        handlers: fork_server.Handlers = {
            "hello": lambda fds: (None, [linux.open_pidfd(os.getpid())]),
            "start_domain": self.start_domain,
            "create_sandbox": self.create_sandbox,
            "create_clone_sandbox": self.create_clone_sandbox,
            "start_template": self.start_template,
        }
        while fork_server.handle_request(control_socket, handlers):
            pass

    def start_domain(self, fds: list[int]) -> HandlerResult:
        """Fork a factory into a new domain, where it serves the control socket `fds[0]`."""

        def serve_domain() -> None:
            self._open_own_namespaces()
            self.serve(socket.socket(fileno=CONTROL_FD))

        def enter_domain() -> None:
            linux.setns(self._staging_namespace_fd, os.CLONE_NEWNS)
            fork_server.redirect_fds(2, fds)
            if self._guest_filter is not None:  # The template of a task runs no env code.
                linux.prctl(linux.PR_SET_DUMPABLE, 1)  # Otherwise it cannot write its id maps.
                linux.enter_user_namespace(0)
                linux.prctl(linux.PR_SET_DUMPABLE, 0)
            linux.unshare(os.CLONE_NEWNS | os.CLONE_NEWPID)
            fork_server.fork_child(serve_domain)

        fork_server.fork_child(enter_domain)
        return None, []

    def _enter_new_root(self, disk_bytes: int, volume_name: str = "") -> int:
        """Assemble a root file system in a new mount namespace, and move this process into it.

        Returns:
            A file descriptor of the tmpfs that holds the writable layers.
        """
        linux.setns(self._staging_namespace_fd, os.CLONE_NEWNS)
        linux.unshare(os.CLONE_NEWNS)
        namespaces.mount_limited_tmpfs("/layer", disk_bytes)
        _mount_writable_overlay("/skeleton", "root", "/assembly")
        for mount_point, source in self._mounts:
            if layer_name := self._layer_names.get(mount_point):
                _mount_writable_overlay(source, layer_name, "/assembly" + mount_point)
            else:
                linux.mount(source, "/assembly" + mount_point, flags=linux.MS_BIND | linux.MS_REC)
        if volume_name:
            linux.bind_mount(f"/volumes/{volume_name}", "/assembly" + VOLUME_DIRECTORY)
        layer_fd = os.open("/layer", os.O_RDONLY)
        linux.move_to_root("/assembly")
        return layer_fd

    def create_sandbox(
        self, fds: list[int], disk_bytes: int, volume_name: str = ""
    ) -> HandlerResult:
        """Return a new sandbox's guest filter, its init process's pidfd and its layers' tmpfs."""
        layer_fd = self._enter_new_root(disk_bytes, volume_name)
        linux.enter_empty_namespaces(linux.SANDBOX_NAMESPACES & ~os.CLONE_NEWNS)
        init_pid = linux.start_init_process(self._pid_namespace_fd, self._sleep_path)
        return self._guest_filter, [linux.open_pidfd(init_pid), layer_fd]

    def create_clone_sandbox(self, fds: list[int], disk_bytes: int) -> HandlerResult:
        """Create a sandbox in the user and PID namespaces of the checkpoint with pidfd `fds[0]`.

        Returns:
            A socket on which the checkpoint's clone receives its other namespaces, and the
            tmpfs of the sandbox's layers.
        """
        layer_fd = self._enter_new_root(disk_bytes)
        receiver, sender = socket.socketpair(type=socket.SOCK_SEQPACKET)

        def send_namespaces() -> None:
            os.close(CONTROL_FD)
            linux.mount_proc()
            # A process may enter only namespaces that its own user namespace owns.
            linux.setns(fds[0], os.CLONE_NEWUSER)
            linux.enter_empty_namespaces(linux.SANDBOX_NAMESPACES)
            linux.allow_privileged_ports()
            names = ("net", "ipc", "uts", "mnt")
            namespace_fds = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in names]
            socket.send_fds(sender, [b"."], namespace_fds)

        with receiver, sender, contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, layer_fd)
            with linux.use_pid_namespace(fds[0], self._pid_namespace_fd):
                fork_server.fork_child(send_namespaces)
            on_failure.pop_all()
            return None, [receiver.detach(), layer_fd]

    def start_template(
        self, fds: list[int], disk_bytes: int, argv: list[str], env_vars: dict[str, str]
    ) -> HandlerResult:
        """Execute `argv` in a new root, and return its pidfd and the tmpfs of its layers."""
        layer_fd = self._enter_new_root(disk_bytes)
        linux.enter_empty_namespaces(linux.SANDBOX_NAMESPACES & ~os.CLONE_NEWNS)

        def exec_template() -> NoReturn:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            linux.mount_proc()
            os.chdir(self._working_directory)
            fork_server.exec_program(fds, argv, env_vars)

        _, pidfds = fork_server.fork_with_pidfd(exec_template)
        return None, [*pidfds, layer_fd]


def _create_factory(config_path: str) -> SandboxFactory:
    """Build the staging root, make it this process's root, and drop privileges."""
    with open(config_path, "rb") as file:
        config = frames.unpack_message(file.read())
    view_fields, mounts, source_layers, for_tasks, gpu_fields, *paths = config
    staging_directory, home_directory, sleep_path, volumes_directory = paths
    file_view = FileView(*view_fields)
    is_root = os.geteuid() == 0
    syscall_filter = seccomp.build_filter(_SOCKET_FAMILIES, for_tasks=for_tasks)
    guest_filter = None if for_tasks else seccomp.compile_mount_filter()
    os.umask(0o022)
    owner_id = id_mapping.get_root_host_uid() if for_tasks else HOST_ID_UNDER_ROOT
    if not is_root:
        if for_tasks:
            id_mapping.become_root()
        else:
            linux.enter_user_namespace(0)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    linux.make_mounts_private()
    gpus = GpuAssets(*map(tuple, gpu_fields)) if gpu_fields else None
    staging_root = StagingRoot(staging_directory, file_view, owner_id if is_root else None, gpus)
    staging_root.build_tree(
        home_directory, [MountSpec(*fields) for fields in mounts], source_layers.values()
    )
    if volumes_directory:
        staging_root.stage_volumes(volumes_directory)
    _fork_into_pid_namespace()
    linux.mount_proc(f"{staging_directory}/proc")
    linux.bind_mount(staging_directory, staging_directory)
    import_guard.disable_imports()
    linux.pivot_root(staging_directory)
    _enter_nested_user_namespace(is_root, for_tasks)
    linux.unshare(os.CLONE_NEWNS)
    _fork_into_pid_namespace()
    # libseccomp reports a kernel without seccomp filters as ECANCELED.
    with linux.detect_refusal("load the seccomp filter", errno.ECANCELED):
        syscall_filter.load()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 receives only the signals that it handles.
    factory = SandboxFactory(
        staging_root.mounts, source_layers, file_view.working_directory, sleep_path, guest_filter
    )
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    return factory


def _report_setup_error(control_socket: socket.socket, error: OSError) -> NoReturn:
    """Reply to the host's first request with `error`, so that it learns the type, and exit."""

    def raise_error(*arguments: object) -> NoReturn:
        raise error

    fork_server.handle_request(control_socket, {"create_sandbox": raise_error})
    sys.exit(1)


def main() -> None:
    """Run with one argument: the path of the config that `SandboxBackend` wrote."""
    sys.excepthook = lambda error_type, error, traceback: import_guard.print_traceback(error)
    control_socket = socket.socket(fileno=CONTROL_FD)
    control_socket.set_inheritable(False)
    try:
        factory = _create_factory(sys.argv[1])
    except OSError as error:
        _report_setup_error(control_socket, error)
    except CopyLimitExceeded as error:
        _report_setup_error(control_socket, OSError(str(error)))
    factory.serve(control_socket)

"""Linux system calls that `os` lacks, in all builds of Python or in some.

conda-forge's and uv's builds target an old glibc, so they have no pidfd, memfd or close_range
calls. These go through `syscall` here, the same way on every build. Constants are from the kernel's
uapi headers.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import resource
import signal
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

CLONE_NEWNS = os.CLONE_NEWNS
# The namespaces that a running process can move into; it cannot change its PID namespace.
SANDBOX_NAMESPACES = os.CLONE_NEWNS | os.CLONE_NEWUTS | os.CLONE_NEWIPC | os.CLONE_NEWNET

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_BIND = 4096
MS_MOVE = 8192
MS_REC = 16384
MS_PRIVATE = 1 << 18

MOUNT_ATTR_RDONLY = 1
MOUNT_ATTR_NOSUID = 2
MOUNT_ATTR_NODEV = 4
MOUNT_ATTR_NOEXEC = 8
MOUNT_ATTR_IDMAP = 0x00100000
READ_ONLY = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")

CAP_SYS_CHROOT = 18
CAP_SYS_ADMIN = 21

_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_MNT_DETACH = 2
_MCL_CURRENT, _MCL_ONFAULT = 1, 4
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_SYMLINKS = 4, 0x10
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_CLOSE_RANGE = 424, 434, 436
_MAX_FD = 2**32 - 1
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_CAPABILITY_VERSION_3 = 0x20080522
_NS_GET_PARENT = 0xB702
_Q_SETQUOTA, _PRJQUOTA = 0x800008, 2
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_STEP_DONE, _STEP_REFUSED, _STEP_FAILED = b"D", b"R", b"F"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


class RefusedError(OSError):
    """The kernel or a security policy does not allow a namespace or mount operation."""


@contextlib.contextmanager
def detect_refusal(operation: str, *extra_errnos: int) -> Iterator[None]:
    """Prefix an OSError with `operation`, and raise it as RefusedError if its errno is a refusal.

    `extra_errnos` are those that mean "disabled" or "not supported" for this operation only.
    """
    try:
        yield
    except OSError as error:
        is_refusal = error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS, *extra_errnos)
        error_type = RefusedError if is_refusal else OSError
        raise error_type(error.errno, f"{operation}: {os.strerror(error.errno or 0)}") from None


def _check_result(result: int, operation: str) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{operation}: {os.strerror(error_number)}")
    return result


def syscall(name: str, number: int, *arguments: int | bytes | None) -> int:
    c_arguments = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    return _check_result(_libc.syscall(ctypes.c_long(number), *c_arguments), name)


def open_pidfd(pid: int) -> int:
    """Return a close-on-exec descriptor that becomes readable when process `pid` exits."""
    return syscall("pidfd_open", _SYS_PIDFD_OPEN, pid, 0)


def send_signal(pidfd: int, signal_number: int) -> None:
    syscall("pidfd_send_signal", _SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, None, 0)


def create_memfd(name: str) -> int:
    """Return a close-on-exec descriptor of a new anonymous file, which `seal_size` accepts."""
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    return _check_result(_libc.memfd_create(name.encode(), flags), "memfd_create")


@functools.cache
def get_memfd_device() -> int:
    """Return the `st_dev` of every result of `create_memfd`."""
    with open(create_memfd("probe"), "rb") as file:
        return os.fstat(file.fileno()).st_dev


def seal_size(memfd: int) -> None:
    """Prevent every holder of `memfd` from shrinking or growing it."""
    fcntl.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)


def close_fd_range(first_fd: int, last_fd: int = _MAX_FD) -> None:
    """Close the descriptors from `first_fd` to `last_fd`, inclusive."""
    try:
        syscall("close_range", _SYS_CLOSE_RANGE, first_fd, last_fd, 0)
    except OSError:
        # Linux before 5.9, and older container seccomp profiles, reject the call.
        for fd in map(int, os.listdir("/proc/self/fd")):
            if first_fd <= fd <= last_fd:
                with contextlib.suppress(OSError):  # The listing's descriptor is already closed.
                    os.close(fd)


def keep_only_fds(fds: Mapping[int, int]) -> None:
    """Duplicate each value of `fds` onto its key, and close every other descriptor."""
    # Use temporary descriptors, because one entry's source can be another entry's target.
    first_spare_fd = max(fds) + 1
    copies = {target: fcntl.fcntl(fd, fcntl.F_DUPFD, first_spare_fd) for target, fd in fds.items()}
    first_fd = 0
    for target in sorted(copies):
        os.dup2(copies[target], target)
        if first_fd < target:
            close_fd_range(first_fd, target - 1)
        first_fd = target + 1
    close_fd_range(first_spare_fd)


def unshare(flags: int) -> None:
    # ENOSPC: a user.max_*_namespaces limit. EINVAL: a kernel built without the namespace type.
    with detect_refusal("unshare", errno.ENOSPC, errno.EINVAL):
        os.unshare(flags)


def setns(fd: int, flags: int) -> None:
    with detect_refusal("setns"):
        os.setns(fd, flags)


def prctl(option: int, value: int) -> None:
    _check_result(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def mount(
    source: str, target: str, filesystem_type: str = "", flags: int = 0, options: str = ""
) -> None:
    arguments = (
        os.fsencode(source),
        os.fsencode(target),
        filesystem_type.encode(),
        ctypes.c_ulong(flags),
    )
    # ENODEV: the kernel lacks the file system type.
    with detect_refusal(f"mount {filesystem_type or source} on {target}", errno.ENODEV):
        _check_result(_libc.mount(*arguments, os.fsencode(options)), "mount")


def mount_proc(target: str = "/proc") -> None:
    mount("proc", target, "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)


def unmount(target: str) -> None:
    _check_result(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def clone_tree(
    source: str, set_attributes: int = 0, clear_attributes: int = 0, id_map_fd: int = 0
) -> int:
    """Return a descriptor of a detached, recursive bind mount of `source`.

    `set_attributes` and `clear_attributes` are MOUNT_ATTR flags.
    """
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    with detect_refusal(f"bind {source}"):
        tree_fd = syscall("open_tree", _SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(source), flags)
        try:
            attributes = struct.pack("=QQQQ", set_attributes, clear_attributes, 0, id_map_fd)
            arguments = tree_fd, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, len(attributes)
            syscall("mount_setattr", _SYS_MOUNT_SETATTR, *arguments)
        except OSError:
            os.close(tree_fd)
            raise
    return tree_fd


def attach_tree(tree_fd: int, target: str) -> None:
    """Mount a result of `clone_tree` on `target`, and close `tree_fd`."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_SYMLINKS
    try:
        with detect_refusal(f"mount on {target}"):
            syscall(
                "move_mount", _SYS_MOVE_MOUNT, tree_fd, b"", _AT_FDCWD, os.fsencode(target), flags
            )
    finally:
        os.close(tree_fd)


def bind_mount(
    source: str, target: str, set_attributes: int = 0, clear_attributes: int = 0, id_map_fd: int = 0
) -> None:
    attach_tree(clone_tree(source, set_attributes, clear_attributes, id_map_fd), target)


def move_to_root(directory: str) -> None:
    """Make the mount `directory` the root. Unlike pivot_root, this does not scan all processes."""
    os.chdir(directory)
    mount(".", "/", flags=MS_MOVE)
    with detect_refusal("chroot"):
        os.chroot(".")


def make_mounts_private() -> None:
    """Enter a new mount namespace whose mounts do not propagate to the host."""
    unshare(os.CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def pivot_root(new_root: str) -> None:
    os.chdir(new_root)
    with detect_refusal("pivot_root", errno.EINVAL):  # EINVAL: the host runs from an initramfs.
        _check_result(_libc.pivot_root(b".", b"."), "pivot_root")
    unmount(".")
    os.chdir("/")


def set_capabilities(mask: int) -> None:
    """Keep only the capabilities in `mask`, which covers numbers 0 to 31."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0))
    _check_result(_libc.capset(header, struct.pack("=6I", mask, mask, 0, 0, 0, 0)), "capset")


@contextlib.contextmanager
def suspend_capabilities() -> Iterator[None]:
    """Clear this thread's effective capabilities during the block."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0))
    # The effective, permitted and inheritable sets of capabilities 0 to 31, then of 32 to 63.
    original_sets = (ctypes.c_uint32 * 6)()
    _check_result(_libc.capget(header, original_sets), "capget")
    reduced_sets = (ctypes.c_uint32 * 6)(*original_sets)
    reduced_sets[0] = reduced_sets[3] = 0
    _check_result(_libc.capset(header, reduced_sets), "capset")
    try:
        yield
    finally:
        _check_result(_libc.capset(header, original_sets), "capset")


@contextlib.contextmanager
def block_signals(signal_numbers: Iterable[int]) -> Iterator[None]:
    """Defer the signals until the block ends, so that they interrupt none of its system calls."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal_numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def get_filesystem_type(path: str) -> int:
    """Return the magic number of the file system that contains `path`: see statfs(2)."""
    result = (ctypes.c_long * 32)()  # Larger than `struct statfs`, whose first field is the type.
    _check_result(_libc.statfs(os.fsencode(path), result), f"statfs {path}")
    return int(result[0]) & 0xFFFFFFFF


def sync_filesystem(fd: int) -> None:
    _check_result(_libc.syncfs(fd), "syncfs")


def set_project_quota(device: str, project_id: int, if_dqblk: bytes) -> None:
    command, quota_id = ctypes.c_uint(_Q_SETQUOTA << 8 | _PRJQUOTA), ctypes.c_uint(project_id)
    _check_result(_libc.quotactl(command, os.fsencode(device), quota_id, if_dqblk), "quotactl")


def punch_hole(fd: int, offset: int, size: int) -> None:
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _check_result(_libc.fallocate(fd, mode, *map(ctypes.c_int64, (offset, size))), "fallocate")


def copy_file_range(source_fd: int, target_fd: int, offset: int, size: int) -> int:
    """Copy at most 1 GiB to the same `offset`. Portable Python builds lack `os.copy_file_range`."""
    source_offset, target_offset = (ctypes.byref(ctypes.c_int64(offset)) for _ in range(2))
    c_size = ctypes.c_size_t(min(size, 1 << 30))
    result = _libc.copy_file_range(source_fd, source_offset, target_fd, target_offset, c_size, 0)
    return _check_result(result, "copy_file_range")


def ptrace(request: int, pid: int, data: int = 0) -> None:
    _check_result(_libc.ptrace(request, pid, None, ctypes.c_ulong(data)), "ptrace")


def load_kernel_module(image: bytes) -> None:
    _check_result(_libc.init_module(image, ctypes.c_ulong(len(image)), b""), "init_module")


def create_inotify_fd() -> int:
    return _check_result(_libc.inotify_init1(os.O_CLOEXEC), "inotify_init1")


def add_inotify_watch(inotify_fd: int, path: str, mask: int) -> int:
    return _check_result(_libc.inotify_add_watch(inotify_fd, os.fsencode(path), mask), "inotify")


def lock_in_memory() -> None:
    _check_result(_libc.mlockall(_MCL_CURRENT | _MCL_ONFAULT), "mlockall")


def get_file_flags(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL)


def load_seccomp_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    filter_program = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _check_result(
        _libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), filter_program), "seccomp"
    )


def write_kernel_file(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def enter_user_namespace(inner_id: int) -> None:
    """Enter a new user namespace that maps this process's uid and gid to `inner_id`."""
    uid, gid = os.geteuid(), os.getegid()
    unshare(os.CLONE_NEWUSER)
    deny_setgroups("self")
    write_id_maps(f"{inner_id} {uid} 1", f"{inner_id} {gid} 1", "self")


def create_user_namespace(
    write_maps: Callable[[int], None], run_in_child: Callable[[], object] | None = None
) -> int:
    """Create a user namespace in a temporary child, and return a descriptor of it.

    `write_maps` is called with the child's pid. The child then calls `run_in_child`. If that enters
    another user namespace, the descriptor refers to that one.
    """
    parent_socket, child_socket = socket.socketpair()

    def finish_step() -> None:
        prctl(PR_SET_DUMPABLE, 1)
        child_socket.send(_STEP_DONE)
        child_socket.recv(1)

    if (pid := os.fork()) == 0:
        try:
            parent_socket.close()
            unshare(os.CLONE_NEWUSER)
            finish_step()
            if run_in_child:
                run_in_child()
            finish_step()
        except Exception as error:
            status = _STEP_REFUSED if isinstance(error, RefusedError) else _STEP_FAILED
            child_socket.send(status + f"{type(error).__name__}: {error}".encode())
        finally:
            os._exit(0)
    child_socket.close()

    def wait_for_step() -> None:
        if (reply := parent_socket.recv(4096)) != _STEP_DONE:
            error_type = RefusedError if reply.startswith(_STEP_REFUSED) else OSError
            reason = reply[1:].decode(errors="replace") or f"process {pid} was killed"
            raise error_type(f"cannot create a user namespace: {reason}")

    try:
        wait_for_step()
        write_maps(pid)
        parent_socket.send(b".")
        wait_for_step()
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        parent_socket.close()
        with contextlib.suppress(PermissionError):  # It then exits on end of file.
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def open_parent_namespace(namespace: int) -> int:
    return fcntl.ioctl(namespace, _NS_GET_PARENT)


def deny_setgroups(pid: int | str) -> None:
    with detect_refusal("write setgroups"):
        write_kernel_file(f"/proc/{pid}/setgroups", "deny")


def write_id_maps(uid_map: str, gid_map: str, pid: int | str) -> None:
    with detect_refusal("write uid_map and gid_map"):
        write_kernel_file(f"/proc/{pid}/uid_map", uid_map)
        write_kernel_file(f"/proc/{pid}/gid_map", gid_map)


def get_id_ranges() -> list[tuple[int, int]]:
    """Return the first uid and the size of each range that this user namespace maps."""
    with open("/proc/self/uid_map") as lines:
        return [(int(first_id), int(size)) for first_id, _, size in map(str.split, lines)]


def is_initial_user_namespace() -> bool:
    return get_id_ranges() == [(0, 2**32 - 1)]


def set_filesystem_ids(owner_id: int) -> None:
    """Set the uid and gid for file access. This clears the effective file capabilities."""
    _libc.setfsgid(owner_id)
    _libc.setfsuid(owner_id)


def write_identity_maps(pid: int) -> None:
    id_map = "\n".join(f"{first_id} {first_id} {size}" for first_id, size in get_id_ranges())
    write_id_maps(id_map, id_map, pid)


def become_user(uid: int, gid: int, supplementary_gids: Sequence[int] = ()) -> None:
    with contextlib.suppress(PermissionError):  # It is denied if only one id is mapped.
        os.setgroups(supplementary_gids)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def become_root_of(user_namespace: int) -> None:
    setns(user_namespace, os.CLONE_NEWUSER)
    become_user(0, 0)


def lower_rlimit(rlimit: int, value: int) -> None:
    """Set the soft and hard limits to `value`, or to the current hard limit if that is lower."""
    hard_limit = resource.getrlimit(rlimit)[1]
    limit = value if hard_limit == resource.RLIM_INFINITY else min(value, hard_limit)
    resource.setrlimit(rlimit, (limit, limit))


def bring_up_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as ioctl_socket:
        fcntl.ioctl(ioctl_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def allow_privileged_ports() -> None:
    """Let every process in this network namespace bind a port below 1024."""
    write_kernel_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def enter_empty_namespaces(clone_flags: int) -> None:
    unshare(clone_flags)
    with detect_refusal("configure the UTS and network namespaces"):
        socket.sethostname("agentenv")
        bring_up_loopback()


@contextlib.contextmanager
def use_pid_namespace(pid_namespace: int | None, own_pid_namespace: int) -> Iterator[None]:
    """Create the block's child processes in another PID namespace.

    `pid_namespace` is a namespace descriptor or a pidfd, or None for a new namespace.
    """
    if pid_namespace is None:
        unshare(os.CLONE_NEWPID)
    else:
        setns(pid_namespace, os.CLONE_NEWPID)
    try:
        yield
    finally:
        setns(own_pid_namespace, os.CLONE_NEWPID)


def start_init_process(own_pid_namespace: int, sleep_program: str = "sleep") -> int:
    """Start `sleep_program` as process 1 of a new PID namespace, and return its pid."""
    # It inherits an ignored SIGCHLD, so the kernel reaps the orphans that it adopts.
    previous_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with use_pid_namespace(None, own_pid_namespace):
            return os.posix_spawnp(sleep_program, ["sleep", "infinity"], {})
    finally:
        signal.signal(signal.SIGCHLD, previous_handler)

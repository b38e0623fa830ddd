"""Builds the seccomp filters under which templates and their guests run."""

import contextlib
import ctypes
import errno
import socket
import termios
from collections.abc import Collection
from typing import Any

from agentenv_guest.system import linux

# These have effects outside a guest's namespaces, or expose a large kernel attack surface.
_DENIED_SYSCALLS = """
    acct add_key bpf delete_module fanotify_init finit_module init_module io_uring_enter
    io_uring_register io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load keyctl
    lookup_dcookie modify_ldt name_to_handle_at open_by_handle_at perf_event_open pidfd_getfd
    process_madvise quotactl quotactl_fd reboot request_key swapoff swapon syslog userfaultfd
""".split()  # noqa: SIM905
_TRACING_SYSCALLS = ("process_vm_readv", "process_vm_writev", "ptrace")
_MOUNT_SYSCALLS = """
    chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree pivot_root
    umount umount2 unshare
""".split()  # noqa: SIM905
# The number is the same on every architecture. Older versions of libseccomp lack the name.
_SYS_OPEN_TREE_ATTR = 467
_LIBRARY_NAME = "libseccomp.so.2"
_LOW_32_BITS_MASK = 0xFFFFFFFF
_SOCKET_TYPE_MASK = 0xF


class LibseccompMissing(linux.RefusedError):
    def __init__(self) -> None:
        super().__init__(errno.ELIBACC, "libseccomp is not installed")


def _import_pyseccomp() -> Any:
    try:
        import pyseccomp
    except RuntimeError as error:
        # pyseccomp also raises this if it cannot run ldconfig, so check with the dynamic linker.
        try:
            ctypes.CDLL(_LIBRARY_NAME)
        except OSError:
            raise LibseccompMissing from None
        raise OSError(f"{_LIBRARY_NAME} loads, but importing pyseccomp failed: {error}") from error
    return pyseccomp


def _deny_syscalls(syscall_filter: Any, syscalls: Collection[str | int]) -> None:
    pyseccomp = _import_pyseccomp()
    for syscall in syscalls:
        with contextlib.suppress(OSError):  # This version of libseccomp does not know the name.
            syscall_filter.add_rule(pyseccomp.ERRNO(errno.EPERM), syscall)


def build_filter(
    socket_families: Collection[int],
    extra_denied: Collection[str] = (),
    for_tasks: bool = False,
    for_cuda: bool = False,
) -> Any:
    """Return a `pyseccomp.SyscallFilter` that is ready to `load()`.

    Args:
        socket_families: The address families that `socket` may use.
        extra_denied: System calls to deny in addition to the defaults.
        for_tasks: Allow debuggers and setuid programs such as `su`, as Docker does.
        for_cuda: Allow the listening AF_UNIX socket that cuInit creates, but no `connect`.

    Raises:
        LibseccompMissing: libseccomp is not installed.
    """
    pyseccomp = _import_pyseccomp()
    deny = pyseccomp.ERRNO(errno.EPERM)
    syscall_filter = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    syscall_filter.set_attr(pyseccomp.Attr.CTL_NNP, int(not for_tasks))
    denied_tracing = () if for_tasks else _TRACING_SYSCALLS
    _deny_syscalls(syscall_filter, (*_DENIED_SYSCALLS, *extra_denied, *denied_tracing))
    # The most important family to deny is AF_VSOCK, which network namespaces do not isolate.
    allowed_families = set(socket_families)
    if for_cuda:
        allowed_families.add(socket.AF_UNIX)
        # cuInit looks for an MPS daemon, and ENOENT is the result on a host that has none.
        syscall_filter.add_rule(pyseccomp.ERRNO(errno.ENOENT), "connect")
        for type_number in set(range(_SOCKET_TYPE_MASK + 1)) - {socket.SOCK_SEQPACKET}:
            has_type = pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _SOCKET_TYPE_MASK, type_number)
            syscall_filter.add_rule(deny, "socket", has_type)
    max_family = max(allowed_families, default=socket.AF_UNSPEC)
    syscall_filter.add_rule(deny, "socket", pyseccomp.Arg(0, pyseccomp.GT, max_family))
    for family in set(range(max_family + 1)) - allowed_families:
        syscall_filter.add_rule(deny, "socket", pyseccomp.Arg(0, pyseccomp.EQ, family))
    syscall_filter.add_rule(deny, "socketpair", pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX))
    if socket.AF_UNIX not in socket_families:
        # A datagram socket from `socketpair` can still send to any socket that has a path.
        for socket_type in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            has_type = pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _SOCKET_TYPE_MASK, socket_type)
            syscall_filter.add_rule(deny, "socketpair", has_type)
    # TIOCSTI injects input into a terminal.
    is_tiocsti = pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _LOW_32_BITS_MASK, termios.TIOCSTI)
    syscall_filter.add_rule(deny, "ioctl", is_tiocsti)
    return syscall_filter


def compile_mount_filter() -> bytes:
    """Return a BPF filter that denies mounts, `chroot` and `unshare`, but allows `setns`.

    A guest loads this second filter after it has entered its sandbox.
    """
    pyseccomp = _import_pyseccomp()
    syscall_filter = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    _deny_syscalls(syscall_filter, (*_MOUNT_SYSCALLS, _SYS_OPEN_TREE_ATTR))
    with open(linux.create_memfd("filter"), "w+b") as bpf_file:
        syscall_filter.export_bpf(bpf_file)
        bpf_file.seek(0)
        return bpf_file.read()

"""Restricts a process to a list of paths, without privileges. See landlock(7)."""

import os
import struct
from collections.abc import Iterable

from agentenv_guest.system import linux

_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = _RULE_PATH_BENEATH = 1

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
READ = EXECUTE | READ_FILE | READ_DIR
ALL_RIGHTS = (1 << 15) - 1
TRUNCATE = 1 << 14
_FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
_TCP_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 3


def get_abi_version() -> int:
    """Return the Landlock ABI version, or 0 if the kernel does not support Landlock."""
    try:
        return linux.syscall("landlock", _SYS_CREATE_RULESET, None, 0, _QUERY_VERSION)
    except OSError:
        return 0


def restrict_self(rules: Iterable[tuple[str, int]], handled_rights: int) -> None:
    """Deny `handled_rights` except where a `(path, rights)` rule grants them.

    This also denies TCP, and abstract sockets and signals outside the domain. It omits any
    restriction that the kernel does not support.
    """
    abi_version = get_abi_version()
    if not abi_version:
        return
    # ABI versions 2 and 3 each added one right.
    handled_rights &= ALL_RIGHTS >> max(0, 3 - abi_version)
    ruleset = struct.pack(
        "=QQQ",
        handled_rights,
        _TCP_BIND_AND_CONNECT if abi_version >= 4 else 0,
        _ABSTRACT_SOCKETS_AND_SIGNALS if abi_version >= 6 else 0,
    )
    ruleset_fd = linux.syscall("landlock", _SYS_CREATE_RULESET, ruleset, len(ruleset), 0)
    for path, rights in rules:
        allowed_rights = (
            rights & handled_rights & (ALL_RIGHTS if os.path.isdir(path) else _FILE_RIGHTS)
        )
        try:
            path_fd = os.open(path, os.O_PATH)
        except FileNotFoundError, PermissionError:
            continue  # There is nothing that a rule could make accessible.
        rule = struct.pack("=Qi", allowed_rights, path_fd)
        linux.syscall(f"landlock {path}", _SYS_ADD_RULE, ruleset_fd, _RULE_PATH_BENEATH, rule, 0)
        os.close(path_fd)
    linux.syscall("landlock", _SYS_RESTRICT_SELF, ruleset_fd, 0)
    os.close(ruleset_fd)

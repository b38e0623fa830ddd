"""Runs Ray and torchrun in a network namespace whose only interface is loopback."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

# The shell remains process 1 and reaps orphans. When it exits, the kernel kills the namespace.
_INIT_SCRIPT = 'ip link set lo up || exit; "$@"; exit'


@contextmanager
def open_offline_namespace() -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the argv prefix and env vars that run a command in new network and PID namespaces."""
    user_flags = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user_flags, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # Ray creates Unix sockets in this directory, and a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as directory:
        env_vars = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **dict.fromkeys(["RAY_TMPDIR", "TMPDIR", "HOME"], directory),
        }
        yield [*unshare, "sh", "-c", _INIT_SCRIPT, "sh"], os.environ | env_vars

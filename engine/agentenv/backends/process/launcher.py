"""A helper process that confines itself with Landlock and seccomp, then executes a template."""

import contextlib
import os
import sys

from agentenv.backends import seccomp
from agentenv.backends.process import file_rules
from agentenv.images.file_view import FileView
from agentenv_guest.protocol import frames
from agentenv_guest.system import landlock, linux


def main() -> None:
    """Run with one argument: the path of the config that `ProcessBackend.start_template` wrote."""
    with open(sys.argv[1], "rb") as file:
        config = frames.unpack_message(file.read())
    view_fields, writable_directory, argv, env_vars, gpu_rules = config
    rules = [*file_rules.iter_read_rules(FileView(*view_fields)), *gpu_rules]
    rules += [(path, landlock.ALL_RIGHTS) for path in (writable_directory, *linux.DEVICES)]

    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    with contextlib.suppress(seccomp.LibseccompMissing):  # This backend has no prerequisites.
        # Without a network namespace, any socket could connect to a service on the host.
        seccomp.build_filter((), ("unshare", "setns"), for_cuda=bool(gpu_rules)).load()
    landlock.restrict_self(rules, landlock.ALL_RIGHTS)
    linux.set_capabilities(0)
    os.execve(argv[0], argv, env_vars)

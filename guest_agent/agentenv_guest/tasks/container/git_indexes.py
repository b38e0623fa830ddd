"""Keeps git's view of a work tree when its files get new inode numbers or ctimes.

An index stores both. If they differ, commands such as `git apply --index` take a file as modified.
"""

import contextlib
import os
import select

from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.container.writable_layer import GitIndexes

# Starts in the index's directory. A linked work tree's has the tree's path in the file `gitdir`,
# and a submodule's configuration has it too.
_REFRESH_SCRIPT = """
if [[ -f gitdir ]]; then cd "$(dirname "$(<gitdir)")"; fi
[[ $PWD != */.git ]] || cd ..
exec git -c core.fsmonitor= -c core.hooksPath=/dev/null update-index -q --refresh
"""
_REFRESH_TIMEOUT = 40.0


def refresh_git_indexes(container: Container, git_indexes: GitIndexes) -> None:
    """Have the container's own git update each index, as the index's owner."""
    for path, owner_uid in git_indexes:
        argv = ["bash", "-c", _REFRESH_SCRIPT]
        spec = ProcessSpec(argv, {}, str(owner_uid), os.path.dirname(path))
        with contextlib.suppress(OSError):  # The image may have no git.
            process = container.start_process(spec)
            select.select([process.pidfd], [], [], _REFRESH_TIMEOUT)
            container.remove_process(process)

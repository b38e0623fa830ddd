"""Runs a command as the user `nobody`. Usage, as root: `python as_user.py COMMAND...`.

Python may be installed in root's home directory. This script therefore creates a private mount
namespace in which `nobody` can access Python, the project, the directory in AGENTENV_TEST_READS,
and /dev/kvm.
"""

import os
import shutil
import stat
import sys
from pathlib import Path

from agentenv_guest.system import linux

NOBODY_ID = 65534


def _find_private_ancestor(path):
    """Return the outermost ancestor of `path` that other users cannot traverse, or None."""
    private = [parent for parent in Path(path).parents if not parent.stat().st_mode & stat.S_IXOTH]
    return private[-1] if private else None


def _expose_directories(paths):
    """Cover the private ancestors of `paths` with a tmpfs, and bind-mount `paths` back into it."""
    fds = {path: os.open(path, os.O_PATH) for path in paths if _find_private_ancestor(path)}
    for ancestor in {_find_private_ancestor(path) for path in fds}:
        linux.mount("tmpfs", str(ancestor), "tmpfs", options="mode=755")
    for path, fd in sorted(fds.items()):
        os.makedirs(path, exist_ok=True)
        linux.bind_mount(f"/proc/self/fd/{fd}", path)


def main():
    home = os.environ["HOME"]
    required_paths = [
        sys.base_prefix,
        sys.prefix,
        home,
        Path(__file__).parents[2],
        *sys.path,
        os.path.dirname(shutil.which("firecracker") or ""),
        os.environ.get("AGENTENV_TEST_READS", ""),
    ]
    linux.make_mounts_private()
    directories = [path for path in required_paths if os.path.isdir(path)]
    # A venv can refer to its Python through a link in root's home, as under pyenv.
    _expose_directories({sys.base_prefix, *map(os.path.realpath, directories)})
    if shutil.which("firecracker") and os.path.exists("/dev/kvm"):
        kvm_device = f"{home}/.kvm"
        os.mknod(kvm_device, stat.S_IFCHR | 0o600, os.stat("/dev/kvm").st_rdev)
        os.chown(kvm_device, NOBODY_ID, NOBODY_ID)
        linux.bind_mount(kvm_device, "/dev/kvm", clear_attributes=linux.MOUNT_ATTR_NODEV)
    if id_ranges := os.environ.get("AGENTENV_TEST_SUBORDINATE_IDS"):
        Path(home, ".ids").write_text(f"{id_ranges}\n")
        for path in ("/etc/subuid", "/etc/subgid"):
            linux.bind_mount(f"{home}/.ids", path)
    os.chown(home, NOBODY_ID, NOBODY_ID)
    os.setgroups([])
    os.setresgid(NOBODY_ID, NOBODY_ID, NOBODY_ID)
    os.setresuid(NOBODY_ID, NOBODY_ID, NOBODY_ID)
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()

"""The mount server: mounts containers' overlays as the host's root, and keeps their frozen layers.

Only in an overlay that root has mounted can a directory of a lower layer be renamed. That lets
`git mv` work on an image's directories, and lets forks share layers. Under the volumes directory:

    layers/NAME/tree    a frozen layer
    layers/NAME/ref     a file that each user of the layer hard-links into its own directory

So a layer's reference count survives the death of any process. Guests are untrusted: they send only
names, which are random and so serve as capabilities, and no symlink of theirs is followed.
"""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from agentenv.backends.reaper import remove_tree
from agentenv_guest.system import fork_server, import_guard, linux, namespaces
from agentenv_guest.system.fork_server import CONTROL_FD, HandlerResult
from agentenv_guest.tasks import FIRST_UID

_NAME_PATTERN = re.compile(r"[0-9a-z][0-9a-z-]{0,63}")
_COLLECTION_INTERVAL = 1.0
# chown, dac_override, dac_read_search, fowner, fsetid, sys_admin, mknod and setfcap. An overlay
# uses its mounter's capabilities for as long as it exists.
_CAPABILITY_MASK = sum(1 << number for number in (0, 1, 2, 3, 4, 21, 27, 31))


def check_name(name: object) -> str:
    """Return `name`, or raise OSError unless it is a valid name of a volume or a layer."""
    if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
        raise OSError(f"{name!r:.100} is not a valid name")
    return name


def add_reference(volumes_directory: Path, layer_name: str, user_directory: Path | str) -> None:
    """Keep a frozen layer until `user_directory` is removed."""
    with contextlib.suppress(FileExistsError):
        reference_path = volumes_directory / "layers" / check_name(layer_name) / "ref"
        os.link(reference_path, f"{user_directory}/{layer_name}.ref")


class MountServer:
    def __init__(self, volumes_directory: Path, trees_directory: Path) -> None:
        self._volumes_directory, self._trees_directory = volumes_directory, trees_directory
        self._layers_directory = volumes_directory / "layers"
        self._mount_point = str(volumes_directory / "mount-point")
        self._layers_directory.mkdir(exist_ok=True)
        os.makedirs(self._mount_point, exist_ok=True)

    @contextlib.contextmanager
    def _open_container_directory(self, volume_id: str, name: str) -> Iterator[str]:
        """Yield a path that leads to the same directory even if the guest replaces it."""
        path = self._volumes_directory / check_name(volume_id) / check_name(name)
        fd = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield f"/proc/self/fd/{fd}"
        finally:
            os.close(fd)

    def handle_mount(
        self,
        fds: list[int],
        volume_id: str,
        directory_name: str,
        image_layers: list[str],
        frozen_layers: list[str],
        is_kept: bool,
    ) -> HandlerResult:
        """Return a detached mount of a container's overlay. Layers are listed lowest first."""
        lower_paths = [str(self._trees_directory / check_name(name)) for name in image_layers]
        with self._open_container_directory(volume_id, directory_name) as directory:
            for name in frozen_layers:
                add_reference(self._volumes_directory, name, directory)
                lower_paths.append(str(self._layers_directory / name / "tree"))
            if frozen_layers and not is_kept:
                _copy_root_metadata(lower_paths[-1], f"{directory}/upper")
            namespaces.mount_layers(self._mount_point, lower_paths, directory, is_privileged=True)
        try:
            return None, [linux.clone_tree(self._mount_point)]
        finally:
            linux.unmount(self._mount_point)

    def handle_freeze(self, fds: list[int], volume_id: str, directory_name: str) -> HandlerResult:
        """Move a container's upper layer out of its guest's reach, and return the layer's name."""
        name = os.urandom(12).hex()
        (layer_directory := self._layers_directory / name).mkdir()
        (layer_directory / "ref").touch()
        with self._open_container_directory(volume_id, directory_name) as directory:
            add_reference(self._volumes_directory, name, directory)
            os.rename(f"{directory}/upper", layer_directory / "tree")
        return name, []

    def remove_unused_layers(self) -> None:
        unused_paths = []
        for path in self._layers_directory.glob("*/ref"):
            if path.stat().st_nlink == 1:
                path.unlink()
                unused_paths.append(str(path.parent))

        def remove_layers() -> None:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for layer_path in unused_paths:
                remove_tree(layer_path)

        if unused_paths:
            fork_server.fork_child(remove_layers)  # Requests must not wait for it.


def _copy_root_metadata(source_path: str, destination_path: str) -> None:
    """An overlay's root has the metadata of its upper layer's."""
    with contextlib.ExitStack() as stack:
        open_directory = partial(os.open, flags=os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, source_fd := open_directory(source_path))
        stack.callback(os.close, destination_fd := open_directory(destination_path))
        source_stat = os.fstat(source_fd)
        os.fchown(destination_fd, source_stat.st_uid, source_stat.st_gid)
        shutil.copystat(f"/proc/self/fd/{source_fd}", f"/proc/self/fd/{destination_fd}")


def main() -> None:
    """Run with the volumes directory and the trees directory, and a bound datagram socket."""
    linux.make_mounts_private()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0o022)
    # The overlay's own files then belong to the containers' root, so guests can remove them.
    linux.set_filesystem_ids(FIRST_UID)
    linux.set_capabilities(_CAPABILITY_MASK)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)  # Changing those ids has cleared it.
    server = MountServer(Path(sys.argv[1]), Path(sys.argv[2]))
    handlers: fork_server.Handlers = {"mount": server.handle_mount, "freeze": server.handle_freeze}
    control_socket, collection_time = socket.socket(fileno=CONTROL_FD), 0.0
    while True:
        try:
            if select.select([control_socket], [], [], _COLLECTION_INTERVAL)[0]:
                fork_server.handle_request(control_socket, handlers)
            if time.monotonic() > collection_time:
                collection_time = time.monotonic() + _COLLECTION_INTERVAL
                server.remove_unused_layers()
        except Exception as error:  # One guest's malformed request must not stop the others'.
            import_guard.print_traceback(error)

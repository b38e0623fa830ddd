"""Creates, copies and trims the sparse file behind a task microVM's writable drive."""

import os
import shutil
from pathlib import Path

import anyio.to_thread

from agentenv.backends.channel import Channel
from agentenv.backends.firecracker.block_image import BlockImage, remove_directory
from agentenv.backends.host import Host
from agentenv.images import tools
from agentenv.images.errors import BackendUnavailable
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.system import linux
from agentenv_guest.system.volume_drive import BLOCK_BYTES, MIN_FREE_EXTENT_BYTES

_MAX_CONTAINERS = 3  # The agent's, a separate verifier's and a control run's.
_METADATA_FRACTION = 0.1  # The inode tables take 1/16 of the drive.
_RESERVED_BYTES = 64 << 20  # For the journal and the resume record.
_MIN_TRIM_BYTES = 32 << 20
_IMAGE_BLOCK_BYTES = 64 << 10  # The map of an image has a byte for each block of the whole drive.
# The list is complete, because the host's defaults may be newer than the guest's kernel.
_FEATURES = (
    "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,"
    "large_file,huge_file,dir_nlink,extra_isize,uninit_bg,quota,project"
)
_EXTENDED_OPTIONS = "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,quotatype=prjquota"


def find_mke2fs() -> str:
    # An ordinary user's PATH often has no sbin directory.
    if path := shutil.which("mke2fs") or shutil.which("mke2fs", path="/usr/sbin:/sbin"):
        return path
    raise BackendUnavailable("mke2fs is missing: run `sudo apt install e2fsprogs`")


def format_volume_file(path: Path, disk_bytes: int) -> None:
    """Write an empty file system with room for `disk_bytes` in each of a guest's containers."""
    drive_bytes = _MAX_CONTAINERS * disk_bytes * (1 + _METADATA_FRACTION) + _RESERVED_BYTES
    block_size = str(BLOCK_BYTES)
    path.touch(0o600)
    tools.run_tool(
        find_mke2fs(),
        *("-q", "-t", "ext4", "-O", _FEATURES, "-E", _EXTENDED_OPTIONS, "-J", "size=16"),
        *("-b", block_size, "-i", block_size, "-I", "256", "-m", "0"),
        str(path),
        str(int(drive_bytes) // BLOCK_BYTES),
    )


class Volume:
    """The file of a VM's writable drive. It does not exist until it is written."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.path = host.volumes_directory / f"{host.generate_name()}.ext4"
        self._overhead_bytes = 0  # What the last trim left allocated beyond the guest's usage.

    async def restore_from(self, image: BlockImage) -> None:
        """Write the file. It shares the blocks of `image` if its file system has reflinks."""
        try:
            await anyio.to_thread.run_sync(image.write_file, self.path)
        except BaseException:
            await self.remove()
            raise

    async def create_image(self, parent: BlockImage | None) -> BlockImage:
        """Return an image of the file, which shares its unchanged blocks with `parent`."""
        host = self._host
        link_path, image_path = (host.volumes_directory / host.generate_name() for _ in range(2))
        if parent:  # Its owner may remove it in the meantime.
            parent = parent.create_link(link_path)
        else:
            parent = BlockImage.create_empty(
                link_path, self.path.stat().st_size, _IMAGE_BLOCK_BYTES
            )
        try:
            return await anyio.to_thread.run_sync(parent.copy_changes, image_path, self.path)
        finally:
            await remove_directory(link_path)

    def create_link(self) -> Volume:
        """Return a volume for the same file, which keeps it after this one is removed."""
        link = Volume(self._host)
        link.path.hardlink_to(self.path)
        return link

    def get_allocated_bytes(self) -> int:
        return self.path.stat().st_blocks * 512

    def get_trim_threshold(self) -> int:
        """Return the guest's usage in bytes below which a trim would free enough space."""
        return self.get_allocated_bytes() - self._overhead_bytes - _MIN_TRIM_BYTES

    async def trim(self, channel: Channel, timeout: float) -> None:
        """Deallocate the guest's free blocks. Firecracker supports discard only from 1.17.

        The guest's file system stays frozen until the caller closes `channel`.
        """
        await channel.send(["trim", self.get_trim_threshold()], b"", timeout)
        _, message, _ = await channel.receive(timeout)
        match frames.unpack_message(message):
            case ["free", int(used_bytes), [*extents]]:
                await anyio.to_thread.run_sync(self.deallocate_extents, extents)
                self._overhead_bytes = max(self.get_allocated_bytes() - used_bytes, 0)

    def deallocate_extents(self, extents: list[object]) -> None:
        """Punch a hole for each of a guest's `extents`, which are pairs of an offset and a size."""
        with self.path.open("r+b", buffering=0) as file:
            drive_bytes = os.fstat(file.fileno()).st_size
            previous_end = 0
            for extent in extents:
                match extent:
                    case [int(offset), int(size)] if (
                        size >= MIN_FREE_EXTENT_BYTES
                        and previous_end <= offset <= drive_bytes - size
                    ):
                        linux.punch_hole(file.fileno(), offset, size)
                        previous_end = offset + size
                    case _:
                        raise ProtocolError("a malformed list of free extents")

    async def remove(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.path.unlink, True)

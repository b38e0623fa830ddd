"""Configures and boots a VM."""

from collections.abc import Mapping
from pathlib import Path

from agentenv.backends.firecracker.vmm import VOLUME_DRIVE, VSOCK_SOCKET, Vmm
from agentenv.images import disks

LAYER_DRIVE = "layers"
READ_ONLY_DRIVES = ("runtime", "code", *disks.DISK_NAMES, LAYER_DRIVE)
# With these, a reboot or a panic makes the VMM exit, and the kernel skips the slow keyboard probe.
_BOOT_ARGUMENTS = "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd"
# A kernel that zeroes pages would make the host allocate each page that passes through the balloon.
_BOOT_ARGUMENTS += " init_on_alloc=0 init_on_free=0"
_GUEST_CID = 3


async def boot_vm(vmm: Vmm, files: Mapping[str, Path], memory_bytes: int, vcpu_count: int) -> None:
    """Configure and start the VM of a new VMM, with a drive for each disk in `files`."""
    await vmm.call(
        "PUT",
        "/machine-config",
        vcpu_count=vcpu_count,
        mem_size_mib=memory_bytes >> 20,
        track_dirty_pages=True,
    )
    await vmm.call(
        "PUT",
        "/boot-source",
        kernel_image_path="kernel",
        initrd_path="initramfs",
        boot_args=_BOOT_ARGUMENTS,
    )
    for drive_name in (name for name in (*READ_ONLY_DRIVES, VOLUME_DRIVE) if name in files):
        await vmm.call(
            "PUT",
            f"/drives/{drive_name}",
            drive_id=drive_name,
            path_on_host=drive_name,
            is_root_device=False,
            is_read_only=drive_name != VOLUME_DRIVE,
        )
    await vmm.call("PUT", "/vsock", guest_cid=_GUEST_CID, uds_path=VSOCK_SOCKET)
    await vmm.call("PUT", "/balloon", amount_mib=0, deflate_on_oom=True)
    await vmm.call("PUT", "/actions", action_type="InstanceStart")

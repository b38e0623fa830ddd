"""Builds a microVM's initramfs, which loads modules and mounts a writable overlay on the disks."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from agentenv.images import kernel, tools
from agentenv.images.cache import BuildCache, compute_fingerprint
from agentenv.images.errors import BackendUnavailable
from agentenv_guest.system import deferred_modules
from agentenv_guest.system.changed_files import TEMP_DIRECTORY

BOOT_MARKER = "agentenv: this kernel boots"
_KERNEL_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "overlay",
    "squashfs",
    "erofs",
    "loop",
    "veth",
    "crc32c_generic",  # ext4 needs it, but does not list it as a dependency.
    "ext4",
    "quota_v2",
)

_INIT_SCRIPT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /proc /runtime /code /layer /new
mount -t devtmpfs dev /dev
mount -t proc proc /proc
for module in /modules/*.ko; do [ ! -e "$module" ] || insmod "$module"; done
. /boot.sh
"""

_BOOT_SCRIPT_TEMPLATE = """
mount -o ro /dev/vda /runtime
mount -o ro /dev/vdb /code
mount -t tmpfs -o size={disk_bytes},mode=755 layer /layer
mkdir /layer/upper /layer/work /layer/bin
cp /bin/busybox /layer/bin/
mount -t overlay -o lowerdir=/code:/runtime,upperdir=/layer/upper,workdir=/layer/work root /new
cd /new
mkdir -p dev proc sys etc tmp var/tmp usr/bin run/agentenv .{temp_directory} ./{home}
[ -e bin ] || [ -L bin ] || mkdir bin
[ -s etc/passwd ] || echo root:x:0:0::{home}:/bin/sh >etc/passwd
[ -s etc/hosts ] || echo 127.0.0.1 localhost agentenv >etc/hosts
{mount_commands}
mount --move /layer run/agentenv
mount --move /dev dev
mount --move /proc proc
mount -t sysfs sys sys
mkdir dev/shm
ln -s /proc/self/fd dev/fd
chroot . /run/agentenv/bin/busybox --install -s /run/agentenv/bin
[ -e bin/sh ] || [ -L bin/sh ] || ln -s /run/agentenv/bin/sh bin/sh
python={python}
chroot . /run/agentenv/bin/test -x "$python" || python=python3
exec switch_root /new /run/agentenv/bin/env -i {env_vars} "$python" {arguments}
"""
# The modules get their own tmpfs, so that they do not count toward the size of the layer.
_KEEP_DEFERRED_MODULES = (
    "mkdir /layer/modules; mount -t tmpfs -o mode=700 modules /layer/modules; "
    'for module in /deferred/*.ko; do [ ! -e "$module" ] || cp "$module" /layer/modules/; done'
)


def _create_cpio_archive(files: Mapping[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o755)
        names = sorted({*files, *(os.path.dirname(name) for name in files)} - {""})
        file_list = "\n".join(names).encode()
        return tools.run_tool(
            "busybox", "cpio", "-o", "-H", "newc", input_data=file_list, cwd=Path(directory)
        )


def _write_base_archive(kernel_image: Path, busybox: Path, archive_path: Path) -> None:
    """Write the part of the initramfs that all guests share: busybox and the kernel modules."""
    if b"=>" in tools.run_tool("ldd", str(busybox), check=False):
        raise BackendUnavailable(
            f"{busybox} is not statically linked: run `sudo apt install busybox-static`"
        )
    names_by_directory = {"modules": _KERNEL_MODULES, "deferred": deferred_modules.MODULE_NAMES}
    files = {
        f"{directory}/{index:02}.ko": module
        for directory, names in names_by_directory.items()
        for index, module in enumerate(kernel.read_modules(kernel_image, names))
    }
    archive_path.write_bytes(_create_cpio_archive(files | {"bin/busybox": busybox.read_bytes()}))


def _write_archives(
    destination: Path, kernel_image: Path, cache: BuildCache, boot_script: str
) -> None:
    busybox = Path(tools.find_program("busybox")).resolve()
    key = compute_fingerprint([kernel_image, busybox, __file__, deferred_modules.__file__])
    base_archive = cache.get_or_build(
        "initramfs", key, lambda path: _write_base_archive(kernel_image, busybox, path)
    )
    shutil.copyfile(base_archive, destination)
    # The kernel unpacks concatenated archives in order. The second one is not cached, because
    # env_vars may hold secrets.
    scripts = {"init": _INIT_SCRIPT.encode(), "boot.sh": os.fsencode(boot_script)}
    with destination.open("ab") as file:
        file.write(_create_cpio_archive(scripts))
    destination.chmod(0o444)


def write_probe_initramfs(destination: Path, kernel_image: Path, cache: BuildCache) -> None:
    """Write an initramfs that prints BOOT_MARKER and then shuts down the VM."""
    _write_archives(destination, kernel_image, cache, f"echo {BOOT_MARKER}; sleep 1; reboot -f")


def write_initramfs(
    destination: Path,
    kernel_image: Path,
    cache: BuildCache,
    command: Sequence[str],
    env_vars: Mapping[str, str],
    disk_bytes: int,
    asset_disk_mounts: Iterable[Mapping[str, str]],
    device_links: Iterable[str],
    keeps_deferred_modules: bool,
) -> None:
    """Write an initramfs that mounts the guest's disks and executes `command`.

    Args:
        destination: The file to write.
        kernel_image: The kernel whose modules the initramfs loads.
        cache: The cache for the part of the initramfs that all guests share.
        command: The Python command line that becomes process 1.
        env_vars: The environment of `command`. It must include PATH and HOME.
        disk_bytes: The size of the writable layer.
        asset_disk_mounts: For each disk from /dev/vdc on, a mapping from guest mount points to
            directories on that disk.
        device_links: For each later drive, the path in /dev of a symlink to create to it.
        keeps_deferred_modules: Whether to leave the modules that the guest loads on demand.
    """
    mount_commands = []
    letters = iter("cdefg")
    for mounts, letter in zip(asset_disk_mounts, letters, strict=False):
        mount_commands.append(f"mkdir /vd{letter}; mount -o ro /dev/vd{letter} /vd{letter}")
        for mount_point, directory in sorted(mounts.items()):
            target = shlex.quote(f".{mount_point}")
            mount_commands.append(
                f"mkdir -p {target}; mount -o bind /vd{letter}/{directory} {target}"
            )
    mount_commands += [f"ln -s vd{next(letters)} {link}" for link in device_links]
    if keeps_deferred_modules:
        mount_commands.append(_KEEP_DEFERRED_MODULES)
    env_vars = {**env_vars, "PATH": f"{env_vars['PATH']}:/run/agentenv/bin"}
    boot_script = _BOOT_SCRIPT_TEMPLATE.format(
        disk_bytes=disk_bytes,
        temp_directory=TEMP_DIRECTORY,
        mount_commands="\n".join(mount_commands),
        home=shlex.quote(env_vars["HOME"]),
        python=shlex.quote(command[0]),
        arguments=shlex.join(command[1:]),
        env_vars=shlex.join(f"{name}={value}" for name, value in env_vars.items()),
    )
    _write_archives(destination, kernel_image, cache, boot_script)

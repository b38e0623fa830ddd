"""Checks that Firecracker can run on this machine, and builds the files that a template boots."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread

import agentenv_guest
from agentenv.backends.base import Backend, Template, TemplateSpec
from agentenv.backends.channel import GuestLost, wait_with_timeout
from agentenv.backends.firecracker import release
from agentenv.backends.firecracker.boot import LAYER_DRIVE, boot_vm
from agentenv.backends.firecracker.features import Features
from agentenv.backends.firecracker.layer_drive import LayerDrive
from agentenv.backends.firecracker.microvm import VmSnapshot
from agentenv.backends.firecracker.vm_memory import SnapshotStore
from agentenv.backends.firecracker.vmm import FirecrackerBinaries, Vmm
from agentenv.backends.firecracker.volume import Volume, find_mke2fs, format_volume_file
from agentenv.backends.reaper import LAUNCH_FAILED_STATUS
from agentenv.errors import BackendError
from agentenv.images import disks, initramfs, kernel, rootfs, tools
from agentenv.images.background import run_image_operation
from agentenv.images.cache import BuildCache, compute_fingerprint
from agentenv.images.errors import BackendUnavailable
from agentenv_guest.system import layer_drive, volume_drive

PROBE_TIMEOUT = 20.0
_PROBE_MEMORY_BYTES = 192 << 20
_PROBE_POLL_INTERVAL = 0.02


class VmBootError(BackendUnavailable):
    """/dev/kvm can be opened, but a guest kernel does not boot."""


class FirecrackerBackend(Backend):
    """Runs each guest in a microVM, under Firecracker's jailer if this process is root."""

    name = "firecracker"

    async def start(self, probe: bool = False) -> None:
        self._cache = BuildCache()
        firecracker = release.find_firecracker()
        jailer = release.find_jailer(firecracker) if os.geteuid() == 0 else None
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            raise BackendUnavailable(
                "/dev/kvm cannot be opened: enable hardware virtualisation, and run "
                "`sudo usermod -aG kvm $USER`"
            )
        version = await anyio.to_thread.run_sync(release.check_version, firecracker)
        self._binaries = FirecrackerBinaries(firecracker, jailer, Features(version))
        if probe:
            try:
                tools.find_program("mksquashfs")
                await self._check_kvm(kernel.find_kernel())
            except BaseException:
                self.close()
                raise
        await self.host.create_volumes_directory()
        if self.assets.profile.runs_containers:
            find_mke2fs()
            self._layer_drive = LayerDrive(
                self.host.volumes_directory / f"{self.host.generate_name()}.layers"
            )
            for image_id in self.assets.image_ids:
                await self.prepare_image(image_id)

    async def prepare_image(self, image_id: str) -> None:
        await run_image_operation(partial(self._layer_drive.add_image, image_id))

    async def _check_kvm(self, kernel_image: Path) -> None:
        """Raise VmBootError unless a guest boots. The result is cached until the host reboots.

        Being able to open /dev/kvm does not show that KVM works.
        """
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        key = f"{boot_id}-{compute_fingerprint([self._binaries.firecracker, kernel_image])}"
        is_cached = self._cache.has_entry("probe", key)
        failure = "" if is_cached else await self._boot_probe_vm(kernel_image)
        result_path = self._cache.get_or_build("probe", key, lambda path: path.write_text(failure))
        if failure := result_path.read_text():
            raise VmBootError(f"KVM does not boot a guest on this machine: {failure}")

    async def _boot_probe_vm(self, kernel_image: Path) -> str:
        """Boot a minimal guest. Return a description of the failure, or "" on success."""
        files = await anyio.to_thread.run_sync(self._build_boot_files, kernel_image, None)
        vmm = Vmm(self.host, self._binaries, "the KVM probe", PROBE_TIMEOUT)
        await vmm.start(files)

        async def wait_for_boot_message() -> None:
            while initramfs.BOOT_MARKER not in vmm.output.format_last_lines():
                vmm.check_alive()
                await anyio.sleep(_PROBE_POLL_INTERVAL)

        failure = ""
        try:
            await boot_vm(vmm, files, _PROBE_MEMORY_BYTES, vcpu_count=1)
            await wait_with_timeout(PROBE_TIMEOUT, wait_for_boot_message)
        except (GuestLost, BackendError) as error:
            failure = f"it {error}"
        finally:
            exit_code = await vmm.stop()
        # None means that the reaper died, which killed the VMM. Neither case is a KVM failure.
        if failure and exit_code in (LAUNCH_FAILED_STATUS, None):
            raise BackendError(
                f"the KVM probe failed unexpectedly.{vmm.output.format_last_lines()}"
            )
        return failure

    def _build_boot_files(self, kernel_image: Path, spec: TemplateSpec | None) -> dict[str, Path]:
        """Return the paths of a VM's kernel, initramfs and disks, by name.

        If `spec` is None, the VM is the probe, which only prints that it has booted.
        """
        file_view, cache = self.file_view, self._cache
        files = {
            "kernel": cache.get_or_build(
                "kernel",
                compute_fingerprint([kernel_image]),
                lambda path: path.write_bytes(kernel.unpack_kernel(kernel_image)),
            ),
            "initramfs": self.host.scratch_directory / f"{self.host.generate_name()}.cpio",
        }
        kernel_version = kernel.read_version(files["kernel"])
        release.check_guest_kernel(self._binaries.features.version, kernel_version)
        if spec is None:
            initramfs.write_probe_initramfs(files["initramfs"], kernel_image, cache)
            return files

        python_path = file_view.python_path
        if spec.rootfs_image:  # A custom root file system has its own Python and packages.
            python_path = [path for path in python_path if not file_view.is_library(path)]
            python_path.append(os.path.dirname(os.path.realpath(agentenv_guest.__path__[0])))
        command = tools.build_python_command("agentenv_guest.microvm_main", python_path)
        command += [
            file_view.working_directory,
            str(spec.limits.max_processes),
            self.assets.profile.adapter_name,
            str(int(self.assets.profile.runs_user_code)),
        ]
        disk_bytes = spec.limits.disk_bytes_within_memory
        asset_disks = disks.build_disks(self.assets, file_view, cache)
        disk_mounts = [disk.mounts for disk in asset_disks.values()]
        env_vars = self.add_temp_directory(spec.env_vars)
        device_links = []
        if self.assets.profile.runs_containers:
            files[LAYER_DRIVE] = self._layer_drive.path
            device_links = [layer_drive.DEVICE, volume_drive.DEVICE]
        initramfs.write_initramfs(
            files["initramfs"],
            kernel_image,
            cache,
            command,
            env_vars,
            disk_bytes,
            disk_mounts,
            device_links,
            keeps_deferred_modules=self.assets.profile.runs_containers,
        )
        return files | {
            "runtime": spec.rootfs_image or rootfs.get_runtime_image(file_view, cache),
            "code": rootfs.get_code_image(file_view, cache),
            **{name: disk.path for name, disk in asset_disks.items()},
        }

    async def create_template(self, spec: TemplateSpec) -> Template:
        snapshot = VmSnapshot(self.host, self._binaries, spec, SnapshotStore(self.host))
        kernel_image = (spec.kernel_image or kernel.find_kernel()).resolve()
        files = await anyio.to_thread.run_sync(self._build_boot_files, kernel_image, spec)
        volume = Volume(self.host) if self.assets.profile.runs_containers else None
        try:
            if volume:
                disk_bytes = spec.limits.disk_bytes
                await anyio.to_thread.run_sync(format_volume_file, volume.path, disk_bytes)
                snapshot.volume_image = await volume.create_image(parent=None)
            has_written_files = await snapshot.boot_and_capture(files, volume)
        except BaseException:
            await snapshot.close()
            raise
        finally:
            if volume:
                await volume.remove()
        if has_written_files and spec.warmup_factory and self.assets.profile.runs_user_code:
            # Each guest's constructor would find those files, and add to them.
            await snapshot.close()
            return await self.create_template(replace(spec, warmup_factory=None))
        return snapshot

    def close(self) -> None:
        self._cache.close()

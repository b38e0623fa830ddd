"""Describes the files that a guest needs in addition to Python and the env's code."""

from typing import NamedTuple

from agentenv.images.profiles import GYMNASIUM_PROFILE, GuestProfile


class GpuAssets(NamedTuple):
    """The GPUs of one guest, and the host's files that it needs to use them.

    Attributes:
        gpu_devices: The device node of each GPU in `uuids`.
        control_devices: The device nodes that all GPUs share.
        driver_files: Pairs of a path in the guest's driver directory, and a host file.
    """

    uuids: tuple[str, ...]
    gpu_devices: tuple[str, ...]
    control_devices: tuple[str, ...]
    driver_files: tuple[tuple[str, str], ...]

    @property
    def devices(self) -> tuple[str, ...]:
        return self.gpu_devices + self.control_devices


class GuestAssets(NamedTuple):
    """The directories and images that a backend makes available to a guest.

    Attributes:
        mounts: Read-only mounts, as pairs of a guest mount point and a host directory.
        image_ids: The container images that guests have from the start. `Backend.prepare_image`
            adds others.
        needs_host_programs: A task has no image, so its container uses the host's programs.
        profile: The kind of guest.
        multi_user_tasks: The names of the tasks that need users other than root.
        gpus: The GPUs that every guest of the backend gets.
    """

    mounts: tuple[tuple[str, str], ...] = ()
    image_ids: tuple[str, ...] = ()
    needs_host_programs: bool = False
    profile: GuestProfile = GYMNASIUM_PROFILE
    multi_user_tasks: tuple[str, ...] = ()
    gpus: GpuAssets | None = None

"""Reads host-level settings, which come from the process environment and not from a scenario."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    return Path(os.environ.get("AGENTENV_CACHE") or platformdirs.user_cache_path("agentenv"))


def get_images_directory() -> Path:
    return Path(os.environ.get("AGENTENV_IMAGES") or get_cache_directory() / "images").absolute()


def list_volume_locations() -> list[Path]:
    """Return the directories that may hold the files that tasks write, in order of preference."""
    if path := os.environ.get("AGENTENV_VOLUMES"):
        return [Path(path).absolute()]
    return [get_images_directory() / "volumes", Path("/var/tmp")]


def get_images_limit() -> str | None:
    return os.environ.get("AGENTENV_IMAGES_MAX_GB")


def get_default_runs_directory() -> Path:
    return platformdirs.user_state_path("agentenv") / "runs"


def get_default_e2b_directory() -> Path:
    return platformdirs.user_state_path("agentenv") / "e2b"


def get_firecracker_path() -> str | None:
    return os.environ.get("AGENTENV_FIRECRACKER")


def get_nvidia_root() -> Path:
    """Return the directory under which the NVIDIA driver's `dev` and `usr` are."""
    return Path(os.environ.get("AGENTENV_NVIDIA_ROOT") or "/").absolute()


def get_cgroup_path() -> str | None:
    return os.environ.get("AGENTENV_CGROUP")


def count_usable_cpus() -> int:
    return len(os.sched_getaffinity(0))

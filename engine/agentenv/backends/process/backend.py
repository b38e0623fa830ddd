"""Runs guests as plain processes, for hosts that forbid namespaces."""

import contextlib
import itertools
import logging
import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio.to_thread

from agentenv.backends.base import Template, TemplateSpec
from agentenv.backends.fork_client import ForkServerClient
from agentenv.backends.fork_template import create_fork_template
from agentenv.backends.forking import (
    CloneGroup,
    ForkCheckpoint,
    ForkingBackend,
    ForkResult,
    GuestPaths,
    TemplateDomain,
)
from agentenv.backends.gpus import add_gpu_env_vars, write_driver_directory
from agentenv.backends.host import get_helper_env_vars
from agentenv.backends.process import file_rules
from agentenv.backends.process.gpu_rules import list_gpu_rules
from agentenv.backends.processes import Process
from agentenv.backends.reaper import remove_tree
from agentenv.backends.task_volume import TaskVolume
from agentenv.images.tools import build_helper_command
from agentenv_guest.protocol import frames
from agentenv_guest.system import landlock

logger = logging.getLogger("agentenv")


def _generate_directory_name() -> str:
    """Return a random name for a guest's private directory.

    A guest searches its memory for this name, to detect whether a clone would use its directory.
    """
    return secrets.token_hex(8)


async def _remove_directory(directory: Path) -> None:
    await anyio.to_thread.run_sync(remove_tree, str(directory))


def _open_directory(path: Path) -> int:
    # O_NOFOLLOW, because the guests of a clone group can write to each other's directories.
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _open_guest_paths(directory: Path, clone_group: CloneGroup) -> GuestPaths:
    return GuestPaths(_open_directory(directory), clone_group, directory=directory)


class ProcessBackend(ForkingBackend):
    """Confines each guest with Landlock and seccomp, in a private directory on the host."""

    name = "process"

    async def start(self, probe: bool = False) -> None:
        self.exported_layers = {"root": "/"}
        self._gpu_rules: list[tuple[str, int]] = []
        if gpus := self.assets.gpus:
            self._driver_directory = self.host.scratch_directory / self.host.generate_name()
            self._gpu_rules = list_gpu_rules(gpus, str(self._driver_directory))
            write_driver_directory(self._driver_directory, gpus, os.symlink)
        readable_roots = file_rules.list_readable_roots(self.file_view)
        self._guest_rules = [*((path, landlock.READ) for path in readable_roots), *self._gpu_rules]
        working_directory = self.file_view.working_directory
        # Direct children are yielded first, so the walk can stop before it visits subdirectories.
        children = itertools.takewhile(
            lambda item: os.path.dirname(item[0].path) == working_directory,
            self.file_view.walk_source(working_directory),
        )
        self._project_paths = [entry.path for entry, is_visible in children if is_visible]
        if not landlock.get_abi_version():
            logger.warning("this kernel has no Landlock, so guests can access all of your files")

    def _create_private_directory(self, spec: TemplateSpec, domain: TemplateDomain) -> Path:
        """Return a new directory that holds `tmp`, `root`, and the symlinks `work` and `home`.

        `root` mirrors the host's paths, so that a file such as `../logs/a` or `~/a` is exported
        under the same path as on other backends. `work` has symlinks to the project's entries.
        """
        assert domain.directory is not None
        directory = domain.directory / self.host.generate_name() / _generate_directory_name()
        (directory / "tmp").mkdir(parents=True)
        mirrored_paths = {"work": self.file_view.working_directory, "home": spec.env_vars["HOME"]}
        for name, path in mirrored_paths.items():
            target = "root" + os.path.abspath(path)
            (directory / target).mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(target)
        for path in self._project_paths:
            with contextlib.suppress(FileExistsError):  # It leads to the home directory.
                (directory / "work" / os.path.basename(path)).symlink_to(path)
        return directory

    async def create_domain(self, spec: TemplateSpec) -> TemplateDomain:
        directory = self.host.scratch_directory / self.host.generate_name()
        directory.mkdir()
        return TemplateDomain(partial(_remove_directory, directory), 1, directory=directory)

    async def create_template(self, spec: TemplateSpec) -> Template:
        return await create_fork_template(self, spec)

    async def start_template(
        self, spec: TemplateSpec, domain: TemplateDomain, argv: list[str], fds: list[int]
    ) -> tuple[Process, int]:
        directory = self._create_private_directory(spec, domain)
        env_vars = spec.env_vars | {"HOME": f"{directory}/home", "TMPDIR": f"{directory}/tmp"}
        if gpus := self.assets.gpus:
            env_vars = add_gpu_env_vars(env_vars, gpus, str(self._driver_directory))
            # Without Landlock, only this keeps CUDA off the other GPUs.
            env_vars["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.uuids)
        config = [self.file_view, str(domain.directory), argv, env_vars, self._gpu_rules]
        config_path = self.host.scratch_directory / f"{directory.name}.config"
        config_path.write_bytes(frames.pack_message(config))
        command = [*build_helper_command("agentenv.backends.process.launcher"), str(config_path)]
        process = await self.host.start_process(
            command, fds, get_helper_env_vars(), directory / "work"
        )
        return process, os.open(directory, os.O_RDONLY)

    async def fork_template(
        self,
        spec: TemplateSpec,
        domain: TemplateDomain,
        template: ForkServerClient,
        volume: TaskVolume | None,
        fds: list[int],
    ) -> ForkResult:
        directory = self._create_private_directory(spec, domain)
        limits = spec.limits
        request = (
            "clone_into_directory",
            limits.memory_bytes,
            str(directory),
            limits.disk_bytes,
            self._guest_rules,
        )
        child_pid, (pidfd,) = await template.send_request(
            *request, timeout=spec.start_timeout, fds=fds
        )
        clone_group = CloneGroup(
            partial(_remove_directory, directory.parent), domain=domain, directory=directory.parent
        )
        return child_pid, pidfd, _open_guest_paths(directory, clone_group)

    async def fork_checkpoint(
        self, spec: TemplateSpec, checkpoint: ForkCheckpoint, fds: list[int]
    ) -> ForkResult:
        clone_group = checkpoint.clone_group
        assert clone_group.directory is not None
        directory = clone_group.directory / _generate_directory_name()
        directory.mkdir()
        paths = _open_guest_paths(directory, clone_group)
        try:
            child_pid, pidfd = await checkpoint.fork(fds, str(directory))
        except BaseException:
            os.close(paths.files_fd)
            raise
        return child_pid, pidfd, paths

    @contextlib.contextmanager
    def open_writable_layers(self, paths: GuestPaths) -> Iterator[dict[str, int]]:
        yield {".": paths.files_fd}

    def close(self) -> None:
        """Do nothing: this backend holds no handles."""

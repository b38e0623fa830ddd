"""The host side of the sandbox backend: gets sandboxes from the factory, and forks into them."""

import contextlib
import errno
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from agentenv.backends.base import Template, TemplateSpec
from agentenv.backends.channel import GuestLost
from agentenv.backends.fork_client import (
    ForkServerClient,
    ForkServerLost,
    RequestRefused,
    closing_fds,
    kill_and_wait,
    wait_for_exit,
)
from agentenv.backends.fork_template import ForkTemplate, SharedTemplate, create_fork_template
from agentenv.backends.forking import (
    CloneGroup,
    ForkCheckpoint,
    ForkingBackend,
    ForkResult,
    GuestPaths,
    TemplateDomain,
)
from agentenv.backends.gpus import add_gpu_env_vars
from agentenv.backends.host import get_helper_env_vars
from agentenv.backends.processes import Process
from agentenv.backends.sandbox.staging import MountSpec
from agentenv.backends.sandbox.volumes import VolumeStore, check_disk_limit
from agentenv.backends.task_volume import TaskVolume
from agentenv.errors import BackendError
from agentenv.images import host_programs, id_mapping, store, tools
from agentenv.images.background import run_image_operation
from agentenv.images.errors import BackendUnavailable
from agentenv.images.file_view import is_within
from agentenv.images.tools import build_helper_command
from agentenv.utils import exposed_directories, private_files
from agentenv_guest.protocol import frames
from agentenv_guest.system.fork_server import HandlerResult
from agentenv_guest.system.gpus import DRIVER_DIRECTORY
from agentenv_guest.tasks import IMAGES_DIRECTORY

logger = logging.getLogger("agentenv")
DOCKER_OPTIONS = "--security-opt seccomp=unconfined --security-opt systempaths=unconfined"
_NAMESPACE_FIX = (
    "The sandbox needs Linux 5.14 or later and user namespaces (see `sysctl "
    "user.max_user_namespaces`). On Ubuntu 24.04 run "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; under Docker pass "
    f"`{DOCKER_OPTIONS}`."
)
_LIBSECCOMP_FIX = "Run `sudo apt install libseccomp2`."
_PROBE_DISK_BYTES = 1 << 20
_EXIT_TIMEOUT = 5.0
SETUP_TIMEOUT = 300.0  # Setup walks the project's files, and may have to copy them.
# Killing the factory kills every guest, so a short start_timeout does not apply to its requests.
MIN_REQUEST_TIMEOUT = 60.0


class SandboxRefused(BackendUnavailable):
    """The host does not permit the creation of a sandbox."""


def _get_request_timeout(spec: TemplateSpec) -> float:
    return max(spec.start_timeout, MIN_REQUEST_TIMEOUT)


def _check_devices_are_public(paths: Iterable[str]) -> None:
    for path in paths:
        if ~os.stat(path).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            raise BackendError(
                f"gpus: the guests of a root trainer run as another user, who cannot open {path}. "
                f"Run `sudo chmod o+rw {path}`, or run the trainer as a member of its group."
            )


async def _stop_factory(client: ForkServerClient, process: Process) -> None:
    client.close()
    await kill_and_wait(process)


async def _call_domain_factory(
    spec: TemplateSpec, domain: TemplateDomain, *request: Any, fds: list[int]
) -> HandlerResult:
    """Send a request to a domain's factory. If it times out, kill it and so the whole domain."""
    assert domain.factory is not None
    client, process = domain.factory
    try:
        return await client.send_request(*request, timeout=_get_request_timeout(spec), fds=fds)
    except ForkServerLost:
        await kill_and_wait(process)
        raise


class SandboxBackend(ForkingBackend):
    """Runs each guest in its own namespaces, which a `SandboxFactory` process creates."""

    name = "sandbox"
    _factory: ForkServerClient | None = None
    _factory_process: Process
    _volume_store: VolumeStore | None = None
    _shared_template: ForkTemplate | None = None

    async def start(self, probe: bool = False) -> None:
        self._restart_lock = anyio.Lock()
        self._exit_stack = contextlib.ExitStack()
        runs_user_code = self.assets.profile.runs_user_code
        writable_sources = self.file_view.list_writable_sources() if runs_user_code else []
        self._source_layers = {
            f"source-{index}": path for index, path in enumerate(writable_sources)
        }
        self._layers = {"root": "/"} | self._source_layers
        # Outside its working directory, a task's guest has only the files of its containers.
        working_directory = self.file_view.working_directory
        task_layers = {f"root{working_directory}": working_directory}
        self.exported_layers = self._layers if runs_user_code else task_layers
        if tasks := self.assets.multi_user_tasks:
            self.require_multiple_users(tasks[0])
        if self.assets.gpus and os.geteuid() == 0:
            _check_devices_are_public(self.assets.gpus.devices)
        if self.assets.profile.runs_containers and self.host.has_disk_volumes:
            await self.host.create_volumes_directory()
            self._volume_store = VolumeStore(self.host)
        await self._start_factory()
        for image_id in self.assets.image_ids:
            await self.prepare_image(image_id)
        overlay_directories = [mount.source for mount in self._mounts if mount.contains_project]
        for directory in (*self.file_view.sources, *overlay_directories):
            self._exit_stack.enter_context(
                exposed_directories.register_overlay_directory(directory)
            )
        for mount in self._mounts:
            if mount.maps_owner and not mount.contains_project:
                self._exit_stack.enter_context(
                    exposed_directories.register_exposed_directory(mount.source, mount.hidden_paths)
                )

    def require_multiple_users(self, task_name: str) -> None:
        if not id_mapping.supports_multiple_users():
            raise BackendUnavailable(
                f"the task {task_name!r} needs several users, but the sandbox can map only your "
                f"own user id. To map more, {id_mapping.MULTI_USER_FIX}."
            )

    async def prepare_image(self, image_id: str) -> None:
        await run_image_operation(store.StoredImage(image_id).unpack_tree)

    def _describe_user_mount(self, mount_point: str, source: str) -> MountSpec:
        """Return the mount of one of the user's directories, with the paths to hide in it."""
        file_view = self.file_view
        contains_project = is_within(os.getcwd(), source)
        for path in file_view.private_paths:
            if is_within(path, source) and not contains_project:
                private_files.create_run_subdirectory(path)  # A mount point must exist.
        entries = file_view.walk_mount(source)
        hidden_paths = [entry.path for entry, is_visible in entries if not is_visible]
        exposed_directories.log_hidden_paths(source, hidden_paths)
        return MountSpec(mount_point, source, True, hidden_paths, contains_project)

    def _list_mounts(self) -> list[MountSpec]:
        mounts = [self._describe_user_mount(*mount) for mount in self.assets.mounts]
        if self.assets.profile.runs_containers:
            mounts.append(MountSpec(IMAGES_DIRECTORY, str(store.get_trees_directory()), False))
        if self.assets.needs_host_programs:
            mounts += [
                MountSpec(host_programs.GUEST_MOUNT_POINT + directory, directory, False)
                for directory in host_programs.list_system_directories()
            ]
        return mounts

    def _write_factory_config(self) -> str:
        """Create a factory's staging directory and config file, and return the file's path."""
        staging_directory = self.host.scratch_directory / self.host.generate_name()
        staging_directory.mkdir()
        sleep_path = shutil.which("sleep", path=os.defpath) or tools.find_program("sleep")
        config = [
            self.file_view,
            self._mounts,
            self._source_layers,
            self.assets.profile.runs_containers,
            self.assets.gpus,
            str(staging_directory),
            os.path.expanduser("~"),
            sleep_path,
            str(self._volume_store.directory) if self._volume_store else "",
        ]
        config_path = staging_directory.with_suffix(".config")
        config_path.write_bytes(frames.pack_message(config))
        return str(config_path)

    async def _start_factory(self) -> None:
        host = self.host
        self._mounts = await anyio.to_thread.run_sync(self._list_mounts)
        config_path = self._write_factory_config()
        factory = ForkServerClient()
        output, output_fd = host.output_drain.open_output("the sandbox factory")
        process = None
        try:
            with closing_fds(output_fd, factory.server_socket.detach()) as fds:
                argv = [*build_helper_command("agentenv.backends.sandbox.factory"), config_path]
                process = await host.start_process(argv, fds, get_helper_env_vars())
            # Only creating a complete sandbox shows that the kernel permits every step.
            _, (init_pidfd, files_fd) = await factory.send_request(
                "create_sandbox", _PROBE_DISK_BYTES, timeout=SETUP_TIMEOUT
            )
        except BaseException as error:
            factory.close()
            if process is None or not isinstance(error, ForkServerLost | BackendError):
                raise
            if type(error) is ForkServerLost:  # It may still be printing a traceback.
                await wait_for_exit(process, _EXIT_TIMEOUT)
            await host.stop_process(process)
            host.output_drain.close_output(output)
            raise self._explain_setup_error(error, output.format_last_lines()) from None
        os.close(files_fd)
        await kill_and_wait(Process.from_pidfd(init_pidfd))
        self._factory, self._factory_process = factory, process

    def _explain_setup_error(self, error: Exception, factory_output: str) -> BackendError:
        if isinstance(error, ForkServerLost):
            reason = str(error) or "exited"
            return BackendError(
                f"sandbox setup failed: the factory process {reason}.{factory_output}"
            )
        if not isinstance(error, RequestRefused):
            return BackendError(f"sandbox setup failed: {error}{factory_output}")
        fix = _LIBSECCOMP_FIX if error.errno == errno.ELIBACC else _NAMESPACE_FIX
        if not self.assets.profile.runs_containers:
            fix += ' Or use backend="process".'
        return SandboxRefused(
            f"the sandbox backend cannot run here. {error}{factory_output}\n{fix}"
        )

    async def _call_factory(
        self, spec: TemplateSpec, *request: Any, fds: list[int], may_retry: bool = True
    ) -> HandlerResult:
        """Send a request to the factory. If it dies or times out, restart it and retry once."""
        factory = self._factory
        assert factory is not None
        try:
            return await factory.send_request(*request, timeout=_get_request_timeout(spec), fds=fds)
        except ForkServerLost as error:
            reason = str(error) or "died"
            # All templates and guests die with the factory, and their owners restart them.
            async with self._restart_lock:
                if self._factory is factory:
                    logger.warning("the sandbox factory %s, so it is restarted", reason)
                    await _stop_factory(factory, self._factory_process)
                    await self._start_factory()
            if not may_retry:
                raise GuestLost(
                    f"could not be started, because the sandbox factory {reason}"
                ) from None
            return await self._call_factory(spec, *request, fds=fds, may_retry=False)

    async def create_template(self, spec: TemplateSpec) -> Template:
        if self.assets.profile.runs_containers:
            check_disk_limit(self.host, spec.limits)
        if not self.assets.profile.shares_template:
            return await create_fork_template(self, spec)
        self._shared_template = self._shared_template or ForkTemplate(self, spec)
        await self._shared_template.ensure_running()
        return SharedTemplate(self._shared_template, spec)

    async def create_domain(self, spec: TemplateSpec) -> TemplateDomain:
        client = ForkServerClient()
        try:
            with closing_fds(client.server_socket.detach()) as fds:
                await self._call_factory(spec, "start_domain", fds=fds)
            _, (pidfd,) = await client.send_request("hello", timeout=_get_request_timeout(spec))
        except BaseException as error:
            client.close()
            if isinstance(error, ForkServerLost):
                raise GuestLost("could not be started, because its factory was lost") from None
            raise
        factory = client, Process.from_pidfd(pidfd)
        return TemplateDomain(partial(_stop_factory, *factory), 1, factory=factory)

    async def start_template(
        self, spec: TemplateSpec, domain: TemplateDomain, argv: list[str], fds: list[int]
    ) -> tuple[Process, int]:
        env_vars = self.add_temp_directory(spec.env_vars)
        if self.assets.gpus:
            env_vars = add_gpu_env_vars(env_vars, self.assets.gpus, DRIVER_DIRECTORY)
        request = ("start_template", spec.limits.disk_bytes, argv, env_vars)
        try:
            _, (pidfd, layer_fd) = await _call_domain_factory(spec, domain, *request, fds=fds)
        except ForkServerLost:
            raise GuestLost("could not be started, because its factory was lost") from None
        return Process.from_pidfd(pidfd), layer_fd

    async def fork_template(
        self,
        spec: TemplateSpec,
        domain: TemplateDomain,
        template: ForkServerClient,
        volume: TaskVolume | None,
        fds: list[int],
    ) -> ForkResult:
        if self._volume_store is None:
            return await self._fork_into_sandbox(spec, domain, template, None, fds)
        volume = volume or self._volume_store.create_volume()
        volume.reference_count += 1
        try:
            return await self._fork_into_sandbox(spec, domain, template, volume, fds)
        except BaseException:
            await volume.release_reference()
            raise

    async def _fork_into_sandbox(
        self,
        spec: TemplateSpec,
        domain: TemplateDomain,
        template: ForkServerClient,
        volume: TaskVolume | None,
        fds: list[int],
    ) -> ForkResult:
        limits = spec.limits
        # A task guest's own root holds none of its containers' files.
        is_task = self.assets.profile.runs_containers
        disk_bytes = limits.disk_bytes_within_memory if is_task else limits.disk_bytes
        guest_filter, (init_pidfd, files_fd) = await _call_domain_factory(
            spec, domain, "create_sandbox", disk_bytes, volume.name if volume else "", fds=[]
        )
        request = ("clone_into_sandbox", limits.memory_bytes, limits.max_processes, guest_filter)
        try:
            child_pid, (pidfd,) = await template.send_request(
                *request, timeout=spec.start_timeout, fds=[*fds, init_pidfd]
            )
        except BaseException:
            os.close(files_fd)
            Process.from_pidfd(init_pidfd).kill()
            raise
        init_process = Process.from_pidfd(init_pidfd)
        clone_group = CloneGroup(partial(kill_and_wait, init_process), domain=domain)
        return child_pid, pidfd, GuestPaths(files_fd, clone_group, (init_process,), volume=volume)

    async def fork_checkpoint(
        self, spec: TemplateSpec, checkpoint: ForkCheckpoint, fds: list[int]
    ) -> ForkResult:
        if (checkpoint_pidfd := checkpoint.process.open_pidfd()) is None:
            raise ForkServerLost
        with closing_fds(checkpoint_pidfd):
            _, (namespace_socket_fd, files_fd) = await _call_domain_factory(
                spec,
                checkpoint.clone_group.domain,
                "create_clone_sandbox",
                spec.limits.disk_bytes,
                fds=[checkpoint_pidfd],
            )
        try:
            with closing_fds(namespace_socket_fd):
                child_pid, pidfd = await checkpoint.fork([*fds, namespace_socket_fd], "")
        except BaseException:
            os.close(files_fd)
            raise
        return child_pid, pidfd, GuestPaths(files_fd, checkpoint.clone_group)

    @contextlib.contextmanager
    def open_writable_layers(self, paths: GuestPaths) -> Iterator[dict[str, int]]:
        with contextlib.ExitStack() as stack:
            layer_fds = {}
            for name, mount_point in self._layers.items():
                layer_fds[mount_point] = os.open(name, os.O_RDONLY, dir_fd=paths.files_fd)
                stack.callback(os.close, layer_fds[mount_point])
            yield layer_fds

    def close(self) -> None:
        if self._factory:
            self._exit_stack.close()
            self._factory.close()

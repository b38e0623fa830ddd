"""The blocking classes of the sandbox API. Each forwards to its async class, from any thread."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Concatenate, Self

from agentenv.errors import SandboxClosedError
from agentenv.sandboxes.arguments import SandboxPath
from agentenv.sandboxes.client import ContainerClient
from agentenv.sandboxes.files import AsyncFileReader, AsyncWatcher, FileEvent
from agentenv.sandboxes.pool import AsyncSandboxPool
from agentenv.sandboxes.portal import Portal
from agentenv.sandboxes.process import AsyncProcess, ExitStatus, OutputChunk
from agentenv.sandboxes.sandbox import AsyncSandbox, AsyncSnapshot
from agentenv.scenario.policy import NetworkPolicy


class BlockingWrapper:
    def __init__(self, portal: Portal, target: Any) -> None:
        self._portal, self._target = portal, target

    def __repr__(self) -> str:
        return repr(self._target)


class ClosingWrapper(BlockingWrapper):
    def close(self) -> None:
        """Stop its work, and release its resources. Idempotent."""
        with contextlib.suppress(SandboxClosedError):
            self._portal.call(self._target.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def forward_method[**P, T](
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return a blocking method that has the signature and the docstring of `method`."""

    @wraps(method)
    def call_method(self: BlockingWrapper, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._portal.call(partial(method, self._target, *args, **kwargs))

    return call_method


def forward_factory[**P, W](
    method: Callable[Concatenate[Any, P], Awaitable[Any]], wrapper_class: Callable[[Portal, Any], W]
) -> Callable[Concatenate[Any, P], W]:
    """Like `forward_method`, for a method whose result needs `wrapper_class`."""

    @wraps(method)
    def call_method(self: BlockingWrapper, /, *args: P.args, **kwargs: P.kwargs) -> W:
        target = self._portal.call(partial(method, self._target, *args, **kwargs))
        return wrapper_class(self._portal, target)

    return call_method


class ForwardedAttribute[T]:
    """A read-only attribute that has the value of the async object's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: BlockingWrapper | None, owner: type) -> T:
        value: T = self if instance is None else getattr(instance._target, self._name)  # type: ignore[assignment]
        return value

    def __set__(self, instance: BlockingWrapper, value: T) -> None:
        raise AttributeError(f"{self._name} is read-only")


class _Reader[T](ClosingWrapper):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item: T | None = self._portal.call(self._target.read)
        if not item:
            raise StopIteration
        return item


class Process(_Reader[OutputChunk]):
    """The blocking form of `AsyncProcess`."""

    pid = ForwardedAttribute[int]()
    command = ForwardedAttribute[list[str]]()
    has_pty = ForwardedAttribute[bool]()
    exit_status = ForwardedAttribute[ExitStatus | None]()
    read = forward_method(AsyncProcess.read)
    write = forward_method(AsyncProcess.write)
    close_stdin = forward_method(AsyncProcess.close_stdin)
    resize = forward_method(AsyncProcess.resize)
    send_signal = forward_method(AsyncProcess.send_signal)
    kill = forward_method(AsyncProcess.kill)
    wait = forward_method(AsyncProcess.wait)


class FileReader(_Reader[bytes]):
    """The blocking form of `AsyncFileReader`."""

    size = ForwardedAttribute[int]()
    read = forward_method(AsyncFileReader.read)


class Watcher(_Reader[FileEvent]):
    """The blocking form of `AsyncWatcher`."""

    read = forward_method(AsyncWatcher.read)


class Snapshot(ClosingWrapper):
    """The blocking form of `AsyncSnapshot`."""

    has_processes = ForwardedAttribute[bool]()
    save = forward_method(AsyncSnapshot.save)


class PortForward(ClosingWrapper):
    """The blocking form of `AsyncPortForward`."""

    host = ForwardedAttribute[str]()
    port = ForwardedAttribute[int]()
    url = ForwardedAttribute[str]()


class BlockingContainerClient(BlockingWrapper):
    """The blocking form of `ContainerClient`."""

    exec = forward_method(ContainerClient.exec)
    spawn = forward_factory(ContainerClient.spawn, Process)
    open_file = forward_factory(ContainerClient.open_file, FileReader)
    read_file = forward_method(ContainerClient.read_file)
    write_file = forward_method(ContainerClient.write_file)
    stat = forward_method(ContainerClient.stat)
    list_directory = forward_method(ContainerClient.list_directory)
    make_directory = forward_method(ContainerClient.make_directory)
    move = forward_method(ContainerClient.move)
    remove = forward_method(ContainerClient.remove)
    watch = forward_factory(ContainerClient.watch, Watcher)
    upload = forward_method(ContainerClient.upload)
    download = forward_method(ContainerClient.download)
    forward_port = forward_factory(ContainerClient.forward_port, PortForward)


class Sandbox(BlockingContainerClient, ClosingWrapper):
    """The blocking form of `AsyncSandbox`."""

    id = ForwardedAttribute[str]()
    image_id = ForwardedAttribute[str]()
    user = ForwardedAttribute[str]()
    cwd = ForwardedAttribute[str]()
    env = ForwardedAttribute[dict[str, str]]()
    memory_mb = ForwardedAttribute[int]()
    disk_mb = ForwardedAttribute[int]()
    vcpu_count = ForwardedAttribute[float]()
    host_pid = ForwardedAttribute[int]()
    restart_count = ForwardedAttribute[int]()
    is_paused = ForwardedAttribute[bool]()
    is_closed = ForwardedAttribute[bool]()
    snapshot = forward_factory(AsyncSandbox.snapshot, Snapshot)
    pause = forward_method(AsyncSandbox.pause)
    resume = forward_method(AsyncSandbox.resume)
    network_policy = ForwardedAttribute[NetworkPolicy]()
    set_network = forward_method(AsyncSandbox.set_network)
    get_refused_hosts = forward_method(AsyncSandbox.get_refused_hosts)
    get_usage = forward_method(AsyncSandbox.get_usage)
    service_names = ForwardedAttribute[list[str]]()
    read_service_log = forward_method(AsyncSandbox.read_service_log)
    stop_service = forward_method(AsyncSandbox.stop_service)
    start_services = forward_method(AsyncSandbox.start_services)

    def get_service(self, name: str) -> BlockingContainerClient:
        """Return the process and file methods for a Compose service, or raise KeyError."""
        return BlockingContainerClient(self._portal, self._target.get_service(name))

    def list_processes(self) -> list[Process]:
        """Return the running processes of `spawn`, including those that a fork has inherited."""
        return [Process(self._portal, process) for process in self._target.list_processes()]

    def get_process(self, pid: int) -> Process:
        """Return one of `list_processes`, or raise ProcessLookupError."""
        return Process(self._portal, self._target.get_process(pid))

    def fork(self, count: int = 1, *, include_processes: bool = True) -> list[Sandbox]:
        """Return `count` independent copies. See `AsyncSandbox.fork`."""
        fork = partial(self._target.fork, count, include_processes=include_processes)
        return [Sandbox(self._portal, sandbox) for sandbox in self._portal.call(fork)]


class SandboxPool(ClosingWrapper):
    """Creates sandboxes that share one engine. Any number of threads may use it and them.

    It is closed at exit, or once neither it nor any of its sandboxes is referenced.

    Args:
        **options: The options of `make` that apply to a pool, and defaults for those of `create`.

    Raises:
        ScenarioError: An option is unknown or invalid.
        BackendError: The backend cannot run here.
    """

    backend = ForwardedAttribute[str]()
    sandbox_count = ForwardedAttribute[int]()
    build_image = forward_method(AsyncSandboxPool.build_image)
    load_snapshot = forward_factory(AsyncSandboxPool.load_snapshot, Snapshot)

    def __init__(self, **options: Any) -> None:
        portal = Portal(options)
        super().__init__(portal, portal.pool)

    def create(
        self, image: SandboxPath | None = None, *, snapshot: Snapshot | None = None, **options: Any
    ) -> Sandbox:
        """Start a sandbox, once the pool has capacity for it. See `AsyncSandboxPool.create`."""
        async_snapshot = snapshot._target if isinstance(snapshot, Snapshot) else snapshot
        create = partial(self._target.create, image, snapshot=async_snapshot, **options)
        return Sandbox(self._portal, self._portal.call(create))

    def close(self) -> None:
        """Close all of the pool's sandboxes and snapshots, and stop its engine. Idempotent."""
        self._portal.close()

"""Runs the external programs that build guest images, and the engine's helper processes."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from agentenv.errors import AgentEnvError, BackendError
from agentenv.images.errors import BackendUnavailable, OperationCancelled
from agentenv.utils.text import indent_output
from agentenv_guest.system import linux

_APT_PACKAGES = {
    "apt-cache": "apt",
    "apt-get": "apt",
    "buildah": "buildah runc",
    "bwrap": "bubblewrap",
    "busybox": "busybox-static",
    "dpkg-deb": "dpkg",
    "ldd": "libc-bin",
    "mksquashfs": "squashfs-tools",
    "setpriv": "util-linux",
    "sleep": "coreutils",
    "unshare": "util-linux",
    "xargs": "findutils",
    "xz": "xz-utils",
}
TOOL_TIMEOUT = 6 * 3600.0  # A Dockerfile may compile for hours.
_KILL_TIMEOUT = 10.0
_POLL_SECONDS = 0.25
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@contextlib.contextmanager
def cancel_on(event: threading.Event | None) -> Iterator[None]:
    """Make this thread's image operations raise OperationCancelled once `event` is set."""
    with _cancel_event.set(event):
        yield


def raise_if_cancelled() -> None:
    if (event := _cancel_event.get()) and event.is_set():
        raise OperationCancelled("the preparation of the image was cancelled")


def find_program(name: str) -> str:
    """Return the path of `name`, or raise BackendUnavailable with the command that installs it."""
    if path := shutil.which(name):
        return path
    package = _APT_PACKAGES.get(name, name)
    raise BackendUnavailable(f"{name} is missing: run `sudo apt install {package}`")


def build_python_command(module: str, python_path: Sequence[str], *flags: str) -> list[str]:
    """Return the argv that runs `module.main()` with `python_path` prepended to `sys.path`."""
    code = f"import sys; sys.path[:0] = {list(python_path)!a}; import {module}; {module}.main()"
    return [sys.executable, "-P", *flags, "-c", code]


def build_helper_command(module: str) -> list[str]:
    """Return the argv of an engine helper. It skips the `site` module, to start faster."""
    return build_python_command(module, [os.path.abspath(entry) for entry in sys.path], "-S")


def _format_failure(name: str, output: bytes) -> str:
    return f"{name} failed:{indent_output(output.decode(errors='replace').strip()[-2000:])}"


def communicate_with_timeout[T: (str, bytes)](
    process: subprocess.Popen[T], timeout: float
) -> tuple[T, T]:
    """Like `process.communicate`, but a suspension of this process counts as one poll."""
    remaining_seconds = timeout
    while remaining_seconds > 0:
        raise_if_cancelled()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=min(remaining_seconds, _POLL_SECONDS))
        remaining_seconds -= _POLL_SECONDS
    raise subprocess.TimeoutExpired(process.args, timeout)


@contextlib.contextmanager
def _start_process(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process, and kill it if it is still running when the block exits."""
    # A terminal sends Ctrl-C to its whole process group, but a background operation must continue.
    process_group = 0 if _cancel_event.get() else None
    process = subprocess.Popen(argv, process_group=process_group, **options)
    try:
        yield process
    except KeyboardInterrupt:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.25)  # It received the SIGINT too, and may be cleaning up.
        raise
    finally:
        process.kill()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_TIMEOUT)


def run_process(
    argv: Sequence[str], timeout: float, stdin: IO[bytes] | None = None, cwd: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run `argv` and capture its output. On a timeout, kill it and raise TimeoutExpired."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with _start_process(argv, stdin=stdin or subprocess.DEVNULL, cwd=cwd, **pipes) as process:
        stdout, stderr = communicate_with_timeout(process, timeout)
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


@contextlib.contextmanager
def _translate_timeout(name: str, error_type: type[AgentEnvError]) -> Iterator[None]:
    try:
        yield
    except subprocess.TimeoutExpired as error:
        raise error_type(f"{name} did not exit within {error.timeout:g} s") from None


@contextlib.contextmanager
def _open_memory_file(data: bytes) -> Iterator[IO[bytes]]:
    with open(linux.create_memfd("stdin"), "w+b") as file:
        file.write(data)
        file.seek(0)
        yield file


def run_tool(
    name: str,
    *arguments: str,
    input_data: bytes = b"",
    cwd: Path | None = None,
    check: bool = True,
    error_type: type[AgentEnvError] = BackendError,
    command_prefix: Sequence[str] = (),
) -> bytes:
    """Run the program `name` and return its stdout.

    Args:
        name: A program on PATH.
        *arguments: The program's arguments.
        input_data: The program's stdin.
        cwd: The program's working directory.
        check: Whether a nonzero exit status is an error.
        error_type: The exception to raise if the program fails or exceeds TOOL_TIMEOUT.
        command_prefix: A command that wraps the program, such as `unshare --mount`.
    """
    argv = [*command_prefix, find_program(name), *arguments]
    with _open_memory_file(input_data) as stdin, _translate_timeout(name, error_type):
        result = run_process(argv, TOOL_TIMEOUT, stdin, cwd)
    if check and result.returncode:
        raise error_type(_format_failure(name, result.stdout[-1000:] + result.stderr))
    return result.stdout


def build_parent_death_prefix() -> list[str]:
    """Return a command prefix that kills the program if the calling thread exits."""
    return [find_program("setpriv"), "--pdeathsig", "KILL"]


def build_container_root_prefix(*options: str) -> list[str]:
    """Return a command prefix that enters a user namespace with a task container's id mapping."""
    return [*build_helper_command("agentenv.images.id_mapping"), str(os.getpid()), *options]


def run_as_container_root(name: str, *arguments: str, cwd: Path) -> None:
    """Run the program `name` as root in a user namespace with a task container's id mapping."""
    run_tool(name, *arguments, cwd=cwd, command_prefix=build_container_root_prefix())


@contextlib.contextmanager
def open_container_root_stdout(
    name: str, *arguments: str, cwd: Path, stdin: bytes
) -> Iterator[IO[bytes]]:
    """Start the program `name` as the container's root, and yield its stdout."""
    argv = [*build_container_root_prefix(), find_program(name), *arguments]
    with (
        _open_memory_file(stdin) as stdin_file,
        _start_process(argv, cwd=cwd, stdin=stdin_file, stdout=subprocess.PIPE) as process,
    ):
        assert process.stdout is not None
        yield process.stdout


@contextlib.contextmanager
def open_tool_stdin(
    name: str, *arguments: str, cwd: Path | None = None, command_prefix: Sequence[str] = ()
) -> Iterator[IO[bytes]]:
    """Start the program `name` and yield its stdin, for input that is too large to buffer."""
    argv = [*command_prefix, find_program(name), *arguments]
    with (
        tempfile.TemporaryFile() as output_file,
        _start_process(
            argv, cwd=cwd, stdin=subprocess.PIPE, stdout=output_file, stderr=output_file
        ) as process,
        _translate_timeout(name, BackendError),
    ):
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            yield process.stdin
        communicate_with_timeout(process, TOOL_TIMEOUT)
        if process.returncode:
            output_file.seek(0)
            raise BackendError(_format_failure(name, output_file.read()))

"""Copies files and directories between the host and the container of a `Shell-v0` env."""

import os
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import anyio.to_thread

from agentenv.errors import EnvError
from agentenv.utils.download_directory import create_download_entry
from agentenv.vector.async_vector_env import AcquiredEnv
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.system import file_tree

if TYPE_CHECKING:
    from agentenv.vector.single_env import AgentENV

type _HostPath = str | os.PathLike[str]
type _Transfer = Coroutine[Any, Any, None]


@overload
def upload(env: AgentENV, source: _HostPath, target: str) -> None: ...
@overload
def upload(env: AcquiredEnv, source: _HostPath, target: str) -> _Transfer: ...
def upload(env: AgentENV | AcquiredEnv, source: _HostPath, target: str) -> _Transfer | None:
    """Copy a file or directory from the host into the container of a `Shell-v0` env.

    The copies are owned by root. Sockets, pipes and devices are skipped.

    Args:
        env: A `Shell-v0` env from `make` or `acquire` that has been reset.
        source: The path on the host. It may contain up to 480 MiB.
        target: The path in the container. If `source` is a directory, its contents are added to
            this directory.

    Returns:
        For an acquired env, a coroutine to await. Otherwise None.

    Raises:
        OSError: `source` cannot be read, or exceeds the size limit.
        EnvError: `target` cannot be written.
    """
    if isinstance(env, AcquiredEnv):
        return _upload_async(env, source, target)
    env.call("put_tree", target, file_tree.read_tree(os.fspath(source)))
    return None


async def _upload_async(env: AcquiredEnv, source: _HostPath, target: str) -> None:
    entries = await anyio.to_thread.run_sync(file_tree.read_tree, os.fspath(source))
    await env.call("put_tree", target, entries)


@overload
def download(env: AgentENV, source: str, target: _HostPath) -> None: ...
@overload
def download(env: AcquiredEnv, source: str, target: _HostPath) -> _Transfer: ...
def download(env: AgentENV | AcquiredEnv, source: str, target: _HostPath) -> _Transfer | None:
    """Copy a file or directory from the container of a `Shell-v0` env to the host.

    Only regular files and directories are copied. Symlinks are skipped, because they could point
    to any file on the host. The setuid, setgid and sticky bits are cleared, as is write permission
    for group and others.

    Args:
        env: A `Shell-v0` env from `make` or `acquire` that has been reset.
        source: The path in the container. It may contain up to 48 MiB.
        target: The path on the host. Missing parent directories are created, and existing files
            are replaced.

    Returns:
        For an acquired env, a coroutine to await. Otherwise None.

    Raises:
        EnvError: `source` cannot be read or exceeds the size limit, or the guest sent a path
            outside `target`.
        OSError: `target` cannot be written, or has a symlink in place of a directory.
    """
    if isinstance(env, AcquiredEnv):
        return _download_async(env, source, target)
    _write_download(env.call("get_tree", source), target)
    return None


async def _download_async(env: AcquiredEnv, source: str, target: _HostPath) -> None:
    await anyio.to_thread.run_sync(_write_download, await env.call("get_tree", source), target)


def _write_download(untrusted_entries: Any, target: _HostPath) -> None:
    target_path = Path(target).resolve()
    for entry in untrusted_entries:
        try:
            match entry:
                case [str(relative_path), int(mode), bytes(data)]:
                    file = create_download_entry(target_path, relative_path, mode)
                case _:
                    raise ProtocolError(f"a malformed file: {entry!r:.100}")
        except ProtocolError as error:
            raise EnvError(f"the guest sent {error}") from None
        if file:
            with file:
                file.write(data)

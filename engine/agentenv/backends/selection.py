"""Starts the requested backend, or for `auto` the most isolating backend that passes its probe."""

import logging

from agentenv.backends.base import Backend
from agentenv.backends.host import Host
from agentenv.backends.process.backend import ProcessBackend
from agentenv.backends.sandbox.backend import SandboxBackend
from agentenv.errors import BackendError
from agentenv.images.assets import GuestAssets
from agentenv.images.errors import BackendUnavailable
from agentenv.images.file_view import FileView

logger = logging.getLogger("agentenv")
_logged_choices: set[tuple[str, bool]] = set()


def _get_backend_class(name: str) -> type[Backend]:
    if name == "firecracker":
        from agentenv.backends.firecracker.backend import FirecrackerBackend

        return FirecrackerBackend
    return SandboxBackend if name == "sandbox" else ProcessBackend


async def start_backend(
    name: str, host: Host, file_view: FileView, assets: GuestAssets, needs_egress: bool
) -> Backend:
    """Return the started backend `name`. Only "auto" falls back to a weaker backend.

    Raises:
        BackendUnavailable: The backend, or for "auto" every suitable backend, cannot run here.
        BackendError: The process backend lacks a required feature, or setup failed unexpectedly.
    """
    needs_namespaces = needs_egress or assets._replace(gpus=None) != GuestAssets()
    if name == "process" and needs_namespaces:
        raise BackendError(
            "the process backend cannot confine commands or a browser, and supports neither mounts "
            'nor network access. Use backend="sandbox" or "firecracker".'
        )
    if name != "auto":
        backend = _get_backend_class(name)(host, file_view, assets)
        await backend.start()
        return backend
    reason = ""
    candidates = ["sandbox"] if assets.gpus else ["firecracker", "sandbox"]
    for candidate in (*candidates, *([] if needs_namespaces else ["process"])):
        try:
            backend = _get_backend_class(candidate)(host, file_view, assets)
            await backend.start(probe=True)
            break
        except BackendUnavailable as error:
            logger.debug("%s", error)
            reason = str(error)
    else:
        raise BackendUnavailable(reason)
    if (choice := (candidate, bool(assets.gpus))) not in _logged_choices:
        _logged_choices.add(choice)
        if candidate == "process":
            logger.warning("using the process backend, the weakest, because %s", reason)
        elif assets.gpus:
            logger.info("using the sandbox backend, because a microVM cannot have the `gpus`")
        else:
            logger.info("using the %s backend", candidate)
    return backend

"""The floor for a create with a first command: namespaces and bash, from a C program."""

import anyio

from agentenv.images.tools import find_program


class BubblewrapClient:
    """A `Client` with no writable layer, limits or server. Its sandbox ends with its command."""

    name = "bwrap"

    def __init__(self) -> None:
        self._argv = [find_program("bwrap"), "--unshare-all", "--ro-bind", "/", "/"]
        self._argv += "--proc", "/proc", "--dev", "/dev", "bash", "-c", "true"

    async def create(self) -> None:
        pass

    async def run_true(self, sandbox: None) -> None:
        await anyio.run_process(self._argv)

    async def close(self, sandbox: None) -> None:
        pass

"""The socket to which a VMM forwards its guest's connections. No test boots a VM."""

import socket
from contextlib import ExitStack
from pathlib import Path

import anyio

from agentenv.backends.firecracker.features import Features
from agentenv.backends.firecracker.vmm import VSOCK_SOCKET, FirecrackerBinaries, Vmm
from agentenv.backends.host import open_host


def test_listener_queues_a_burst_of_connections(monkeypatch):
    """Firecracker 1.19 connects without blocking, and resets the guest's connection on EAGAIN."""

    async def connect_without_accepting():
        binaries = FirecrackerBinaries(Path("firecracker"), None, Features((1, 19, 0)))
        async with open_host() as host:
            vmm = Vmm(host, binaries, "a VM", timeout=1)
            vmm.directory.mkdir(parents=True)
            with monkeypatch.context() as patch, ExitStack() as sockets:
                patch.chdir(vmm.directory)
                sockets.enter_context(vmm.listen_vsock(1))
                clients = [
                    sockets.enter_context(socket.socket(socket.AF_UNIX, type_flags))
                    for type_flags in [socket.SOCK_STREAM | socket.SOCK_NONBLOCK] * 300
                ]
                return {client.connect_ex(f"{VSOCK_SOCKET}_1") for client in clients}

    assert anyio.run(connect_without_accepting, backend="trio") == {0}

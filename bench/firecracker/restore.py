"""The time from a template's restore to the first step, against raw API calls."""

import contextlib
import http.client
import io
import json
import os
import pickle
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio

from agentenv.backends.firecracker import release
from agentenv.backends.firecracker.agent_connection import FIRST_ATTEMPT_TIMEOUT
from agentenv.backends.firecracker.block_image import BASE_NAME
from agentenv.backends.firecracker.microvm import VmSnapshot
from agentenv.backends.firecracker.vm_memory import STATE_NAME
from agentenv.backends.firecracker.vmm import API_SOCKET, VSOCK_SOCKET
from agentenv.scheduler.plan import plan_groups
from agentenv.vector.launch import open_guest_manager
from agentenv_guest.microvm_main import SERVER_PORT
from agentenv_guest.protocol import frames
from bench.firecracker.env import WritingCartPole
from bench.harness.runner import Comparison

_TIMEOUT_SECONDS = 120.0
ControlRequest = tuple[list[Any], bytes]


def _build_first_step_requests(pickled_factory: bytes) -> list[ControlRequest]:
    return [
        (
            ["build", _TIMEOUT_SECONDS, _TIMEOUT_SECONDS, 0],
            pickle.dumps(([pickled_factory], 0, b"")),
        ),
        (["reset", None], pickle.dumps(([0], pickle.dumps(None)))),
        (["step", None, "NextStep", None], pickle.dumps([0])),
    ]


async def _time_engine_restore(snapshot: VmSnapshot, requests: list[ControlRequest]) -> float:
    start_time = time.perf_counter()
    guest = await snapshot.clone("timed")
    for message, payload in requests:
        await guest.channel.request(message, payload, _TIMEOUT_SECONDS)
    elapsed = time.perf_counter() - start_time
    guest.process.kill()
    await guest.stop(None)
    return elapsed


def _connect_with_retry(vmm: subprocess.Popen[bytes], path: Path) -> socket.socket:
    while vmm.poll() is None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_TIMEOUT_SECONDS)
        if connection.connect_ex(str(path)) == 0:
            return connection
        connection.close()
        time.sleep(0.001)
    raise RuntimeError(f"Firecracker exited with status {vmm.returncode}")


def _send_request(stream: io.BufferedRWPair, message: list[Any], payload: bytes) -> None:
    stream.write(frames.pack_frame(frames.CONTROL_ID, frames.pack_message(message), payload))
    stream.flush()
    if not (header := stream.read(frames.HEADER.size)):
        raise ConnectionResetError
    stream.read(sum(frames.HEADER.unpack(header)[2:]))


def _connect_to_agent(vmm: subprocess.Popen[bytes], path: Path) -> io.BufferedRWPair:
    """Retry until the agent replies. After a restore, a connection can be reset or lost."""
    timeout, deadline = FIRST_ATTEMPT_TIMEOUT, time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with _connect_with_retry(vmm, path) as connection:
            connection.settimeout(timeout)
            stream = connection.makefile("rwb")  # It keeps the socket open.
            try:
                connection.sendall(b"CONNECT %d\n" % SERVER_PORT)
                stream.readline()
                _send_request(stream, ["wake", time.time(), os.urandom(64), False], b"")
                connection.settimeout(_TIMEOUT_SECONDS)
                return stream
            except (ConnectionError, TimeoutError) as error:
                timeout *= 2 if isinstance(error, TimeoutError) else 1
                with contextlib.suppress(OSError):  # Closing retries a write that has failed.
                    stream.close()
        time.sleep(0.001)
    raise TimeoutError(f"the guest agent did not reply within {_TIMEOUT_SECONDS:g} s")


def _time_raw_restore(snapshot: VmSnapshot, requests: list[ControlRequest]) -> float:
    """Return the seconds to the first step with no jailer, process reaper or event loop."""
    argv = [str(release.find_firecracker()), "--api-sock", API_SOCKET, "--level", "Error"]
    memory_backend = {"backend_type": "File", "backend_path": BASE_NAME}
    load_request = {"snapshot_path": STATE_NAME, "mem_backend": memory_backend, "resume_vm": True}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for link_name, path in snapshot.files.items():
            (directory / link_name).symlink_to(path)
        start_time = time.perf_counter()
        with subprocess.Popen(argv, cwd=directory, stdin=subprocess.DEVNULL) as vmm:
            try:
                with contextlib.closing(http.client.HTTPConnection("vmm")) as api:
                    api.sock = _connect_with_retry(vmm, directory / API_SOCKET)
                    api.request("PUT", "/snapshot/load", json.dumps(load_request))
                    if (response := api.getresponse()).status >= 300:
                        raise RuntimeError(response.read())
                with _connect_to_agent(vmm, directory / VSOCK_SOCKET) as stream:
                    for request in requests:
                        _send_request(stream, *request)
                    return time.perf_counter() - start_time
            finally:
                vmm.kill()


async def compare_restore_time(rounds: int, options: dict[str, Any]) -> Comparison:
    groups = plan_groups(WritingCartPole, 1, options)
    requests = _build_first_step_requests(groups[0].get_pickled_factory(0))
    engine_ms, raw_ms = [], []
    async with open_guest_manager(groups) as manager:
        (snapshot,) = manager.templates.values()
        assert isinstance(snapshot, VmSnapshot)
        for _ in range(rounds):
            await anyio.sleep(0.5)  # Lets the previous VMM finish exiting.
            engine_ms.append(1e3 * await _time_engine_restore(snapshot, requests))
            await anyio.sleep(0.5)
            raw_ms.append(1e3 * _time_raw_restore(snapshot, requests))
    label = "milliseconds from restore to first step"
    return Comparison(
        label,
        statistics.median(engine_ms),
        "raw API calls",
        statistics.median(raw_ms),
        1.25,
        higher_is_better=False,
    )

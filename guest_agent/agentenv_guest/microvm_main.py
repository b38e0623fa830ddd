"""Process 1 of a microVM: it forks the guest server, and reports its exit, output and files."""

import contextlib
import errno
import fcntl
import gc
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from agentenv_guest.adapter_factory import create_adapter
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import CONTROL_ID, EMPTY_REPLY_MESSAGE
from agentenv_guest.runtime.server import GuestServer
from agentenv_guest.system import fork_server, linux, thrashing, vm_memory, volume_drive
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.system.changed_files import ChangedFiles, read_chunks
from agentenv_guest.tasks import VOLUME_DIRECTORY

SERVER_PORT = 52
REPORT_PORT = 53
PROXY_PORT = 54  # The host listens on this one.
OVERLAY_UPPER_DIRECTORY = "/run/agentenv/upper"
_MAX_OUTPUT_BYTES = 16 << 10
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207


def _listen_on_vsock(port: int) -> socket.socket:
    listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    listener.bind((socket.VMADDR_CID_ANY, port))
    listener.listen()
    return listener


@contextlib.contextmanager
def _suppress_connection_reset() -> Iterator[None]:
    """Restoring a snapshot resets every connection, which raises one of several errors."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, ConnectionError) and error.errno != errno.ENOTCONN:
            raise


@contextlib.contextmanager
def _accept_connection(listener: socket.socket) -> Iterator[socket.socket]:
    """Yield the next connection, and suppress the errors of a connection reset."""
    with listener.accept()[0] as connection, _suppress_connection_reset():
        yield connection


def _send_message(connection: socket.socket, message: object, raw: bytes = b"") -> None:
    write_all(connection.fileno(), frames.pack_frame(CONTROL_ID, frames.pack_message(message), raw))


def _receive_message(connection: socket.socket) -> list[object]:
    reader = frames.FrameReader()
    while data := connection.recv(4096):
        for _, message, _ in reader.feed(data):
            return list(frames.unpack_message(message))
    raise ConnectionResetError


def _set_clock_and_entropy(unix_time: float, entropy: bytes) -> None:
    """Replace the time and the kernel's random state, which a VM inherits from its snapshot."""
    time.clock_settime(time.CLOCK_REALTIME, unix_time)
    pool_info = struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy
    with open("/dev/urandom", "wb") as random_device:
        fcntl.ioctl(random_device, _RNDADDENTROPY, pool_info)
        fcntl.ioctl(random_device, _RNDRESEEDCRNG)


def _connect_to_host() -> socket.socket:
    connection = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    # A signal aborts a vsock connect, while Python assumes that it continues, as a TCP one does.
    with linux.block_signals(signal.valid_signals()):
        connection.connect((socket.VMADDR_CID_HOST, PROXY_PORT))
    return connection


def _run_server(output_fd: int, adapter_name: str) -> None:
    fork_server.redirect_fds(output_fd, [])
    listener = _listen_on_vsock(SERVER_PORT)
    server = GuestServer(create_adapter(adapter_name, _connect_to_host))
    while True:
        # The host takes the snapshot during this accept, so every clone resumes here.
        with _accept_connection(listener) as connection:
            match _receive_message(connection):
                case ["wake", float(unix_time), bytes(entropy), bool(is_template)]:
                    _set_clock_and_entropy(unix_time, entropy)
                    if not is_template:  # Each clone has its own drive, which it mounts itself.
                        volume_drive.mount_volume(VOLUME_DIRECTORY)
                    fd = connection.fileno()
                    write_all(fd, frames.pack_frame(CONTROL_ID, EMPTY_REPLY_MESSAGE))
                    server.serve(fd, fd, once=is_template)
                    if is_template:
                        gc.freeze()


def _has_oom_kill() -> bool:
    return "\noom_kill 0\n" not in Path("/proc/vmstat").read_text()


def _send_free_extents(connection: socket.socket, threshold_bytes: int) -> None:
    """If the volume uses less than `threshold_bytes`, let the host deallocate its free blocks."""
    if volume_drive.get_used_bytes(VOLUME_DIRECTORY) >= threshold_bytes:
        _send_message(connection, ["end"])
        return
    with volume_drive.freeze_filesystem(VOLUME_DIRECTORY):
        used_bytes = volume_drive.get_used_bytes(VOLUME_DIRECTORY)
        extents = volume_drive.list_free_extents(volume_drive.DEVICE)
        _send_message(connection, ["free", used_bytes, extents])
        connection.recv(1)  # The host closes the connection when it has finished.


class _BalloonSession:
    """The connection on which the host watches the VM's memory while it resizes the balloon."""

    def __init__(self, connection: socket.socket, server_pidfd: int) -> None:
        self._connection, self._server_pidfd = connection, server_pidfd
        self._has_stopped_server = False

    def fileno(self) -> int:
        return self._connection.fileno()

    def _signal_server(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            linux.send_signal(self._server_pidfd, signal_number)

    def serve_request(self) -> bool:
        """Reply to one request with the memory state. Return False if the connection has ended."""
        with _suppress_connection_reset():
            match _receive_message(self._connection):
                case ["stop_agent"]:
                    self._has_stopped_server = True
                    self._signal_server(signal.SIGSTOP)
                case ["drop_cache"]:
                    linux.write_kernel_file("/proc/sys/vm/drop_caches", "1")
                case ["compact_memory"]:
                    with contextlib.suppress(FileNotFoundError):  # It needs CONFIG_COMPACTION.
                        linux.write_kernel_file("/proc/sys/vm/compact_memory", "1")
            _send_message(self._connection, vm_memory.read_memory_state())
            return True
        return False

    def close(self) -> None:
        self._connection.close()
        if self._has_stopped_server:
            self._signal_server(signal.SIGCONT)


class VmInitProcess:
    def __init__(self, working_directory: str, adapter_name: str, exports_all_files: bool) -> None:
        # Outside its working directory, a task's guest has only the files of its containers.
        exported_directory = "/" if exports_all_files else working_directory
        self._changed_files = ChangedFiles(
            os.open(OVERLAY_UPPER_DIRECTORY, os.O_RDONLY),
            {f".{exported_directory}": exported_directory},
            working_directory,
        )
        self._output = b""
        self._exit_code: int | None = None
        os.makedirs(working_directory, exist_ok=True)
        os.chdir(working_directory)
        self._output_fd, output_fd = os.pipe()
        self._server_pid, (self._server_pidfd,) = fork_server.fork_with_pidfd(
            lambda: _run_server(output_fd, adapter_name)
        )

    def run(self) -> None:
        """Collect the server's output, and serve each connection to `REPORT_PORT`."""
        listener = _listen_on_vsock(REPORT_PORT)
        # If the server exhausts memory, this process could not page its own code back in.
        linux.lock_in_memory()
        sessions: dict[int, _BalloonSession] = {}
        pressure_fds = thrashing.open_pressure_triggers()
        while True:
            input_fds = [self._output_fd, listener.fileno(), *sessions]
            readable, _, stalled_fds = select.select(input_fds, [], pressure_fds)
            if stalled_fds:
                thrashing.handle_memory_stall()
            for fd in sessions.keys() & readable:
                if not sessions[fd].serve_request():
                    sessions.pop(fd).close()
            if self._output_fd in readable:
                self._read_output()
            if listener.fileno() in readable:
                with _accept_connection(listener) as connection:
                    match _receive_message(connection):
                        case ["report", bool(wait_for_exit), bool(includes_unchanged)]:
                            self._send_report(connection, wait_for_exit, includes_unchanged)
                        case ["trim", int(threshold_bytes)]:
                            _send_free_extents(connection, threshold_bytes)
                        case ["read_memory"] if not vm_memory.has_runnable_thread():
                            _send_message(connection, vm_memory.read_memory_state())
                            session = _BalloonSession(connection.dup(), self._server_pidfd)
                            sessions[session.fileno()] = session

    def _read_output(self) -> None:
        self._output = (self._output + os.read(self._output_fd, 1 << 16))[-_MAX_OUTPUT_BYTES:]

    def _send_report(
        self, connection: socket.socket, wait_for_exit: bool, includes_unchanged: bool
    ) -> None:
        """Send the server's exit code and output, then each file changed since the last report."""
        if includes_unchanged:
            self._changed_files.mark_all_changed()
        # The server's channel closes shortly before its exit becomes visible.
        select.select([self._server_pidfd], [], [], 1.0 if wait_for_exit else 0.0)
        with contextlib.suppress(ChildProcessError):
            while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
                pid, wait_status = wait_result
                if pid == self._server_pid:
                    self._exit_code = os.waitstatus_to_exitcode(wait_status)
        _send_message(connection, ["status", self._exit_code, _has_oom_kill()], self._output)
        self._output = b""
        for path, file, size in self._changed_files:
            _send_message(connection, ["file", path, size])
            for chunk in read_chunks(file, size):
                _send_message(connection, ["chunk"], chunk)
        _send_message(connection, ["end"])


def _limit_processes(max_processes: int) -> None:
    """Limit the threads of the whole VM, because RLIMIT_NPROC does not apply to root."""
    thread_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    linux.write_kernel_file("/proc/sys/kernel/threads-max", str(thread_count + max_processes))


def main() -> None:
    """Run with the working directory, max_processes, the adapter name and `exports_all_files`."""
    _limit_processes(int(sys.argv[2]))
    linux.bring_up_loopback()
    socket.sethostname("agentenv")
    VmInitProcess(sys.argv[1], sys.argv[3], bool(int(sys.argv[4]))).run()

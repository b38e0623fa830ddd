"""The sandbox API, for harnesses that run processes and move files without a Gymnasium episode."""

from agentenv.sandboxes.blocking import (
    FileReader,
    PortForward,
    Process,
    Sandbox,
    SandboxPool,
    Snapshot,
    Watcher,
)
from agentenv.sandboxes.files import AsyncFileReader, AsyncWatcher, FileEvent, FileInfo
from agentenv.sandboxes.pool import AsyncSandboxPool, open_sandbox_pool
from agentenv.sandboxes.port_forward import AsyncPortForward
from agentenv.sandboxes.process import AsyncProcess, ExecResult, ExitStatus, OutputChunk
from agentenv.sandboxes.sandbox import AsyncSandbox, AsyncSnapshot, SandboxUsage

__all__ = [
    "AsyncFileReader",
    "AsyncPortForward",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSandboxPool",
    "AsyncSnapshot",
    "AsyncWatcher",
    "ExecResult",
    "ExitStatus",
    "FileEvent",
    "FileInfo",
    "FileReader",
    "OutputChunk",
    "PortForward",
    "Process",
    "Sandbox",
    "SandboxPool",
    "SandboxUsage",
    "Snapshot",
    "Watcher",
    "open_sandbox_pool",
]

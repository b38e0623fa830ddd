"""An environment for mini-swe-agent: `environment_class: agentenv.mini_swe_agent.Environment`."""

import os
import threading
import weakref
from typing import Any

from minisweagent.environments.docker import DockerEnvironment
from pydantic import Field, PositiveInt

from agentenv.errors import ProcessLostError
from agentenv.sandboxes import Sandbox, SandboxPool
from agentenv.sandboxes.adapter_options import AdapterOptions

# With one pipe for both streams, the model sees their output in the order that it was written.
_MERGE_STREAMS = ("sh", "-c", 'exec "$@" 2>&1', "sh")
_pools = weakref.WeakValueDictionary[frozenset[tuple[str, Any]], SandboxPool]()
_pools_lock = threading.Lock()


class EnvironmentConfig(AdapterOptions, frozen=True):
    """AgentENV's options, and these keys of mini-swe-agent's Docker environment."""

    image: str
    cwd: str = "/"
    env: dict[str, str] = Field(default_factory=dict)
    forward_env: tuple[str, ...] = ()
    timeout: PositiveInt = 30
    interpreter: tuple[str, ...] = ("bash", "-lc")


def _get_shared_pool(options: dict[str, Any]) -> SandboxPool:
    """Return the process's pool for `options`, which closes when nothing refers to it."""
    key = frozenset(options.items())
    with _pools_lock:
        _pools[key] = pool = _pools.get(key) or SandboxPool(**options)
    return pool


class Environment(DockerEnvironment):  # type: ignore[misc]
    """Runs an agent's commands in a sandbox. The environments of a process share one pool.

    It inherits the template variables, the serialization and the submission protocol.

    Args:
        **kwargs: The fields of `EnvironmentConfig`.
    """

    config: EnvironmentConfig
    sandbox: Sandbox

    def __init__(self, *, config_class: type = EnvironmentConfig, **kwargs: Any) -> None:
        super().__init__(config_class=config_class, **kwargs)

    def _start_container(self) -> None:
        self._pool = _get_shared_pool(self.config.get_pool_options())
        self.sandbox = self._pool.create(self.config.image, **self.config.get_create_options())
        self.container_id = self.sandbox.id
        self.sandbox.make_directory(self.config.cwd, user="root")

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        """Run `action["command"]`, and return its `output`, `returncode` and `exception_info`.

        Raises:
            Submitted: The command's output is the agent's submission.
            ProcessLostError: The guest has died since the environment started.
        """
        config = self.config
        timeout = timeout or config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            result = self.sandbox.exec(
                [*_MERGE_STREAMS, *config.interpreter, action.get("command", "")],
                cwd=cwd or config.cwd,
                env=forwarded | config.env,
                timeout=timeout,
            )
        except (OSError, ValueError) as error:  # The model's command, or its directory, is invalid.
            return _describe_failure("", error)
        if self.sandbox.restart_count:
            raise ProcessLostError("the agent's guest died, and its processes were lost.")
        text = result.stdout.decode(errors="replace")
        if result.timed_out:
            return _describe_failure(text, TimeoutError(f"timed out after {timeout} seconds"))
        output = {"output": text, "returncode": result.exit_code, "exception_info": ""}
        self._check_finished(output)
        return output

    def cleanup(self) -> None:
        """Close the sandbox. The pool closes once its last environment has been dropped."""
        self.sandbox.close()

    def __del__(self) -> None:
        """Do nothing: a sandbox closes itself when it is dropped, without blocking."""


def _describe_failure(text: str, error: Exception) -> dict[str, Any]:
    return {
        "output": text,
        "returncode": -1,
        "exception_info": f"The command failed: {error}",
        "extra": {"exception_type": type(error).__name__, "exception": str(error)},
    }

"""The exceptions of the public API. The type identifies the source: the caller, env or host."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentenv.faults import Fault


class AgentEnvError(Exception):
    """The base class of all errors that AgentENV defines."""


class ScenarioError(AgentEnvError, ValueError):
    """A scenario file or an option is invalid. No guest is left running."""


class UsageError(AgentEnvError, ValueError):
    """A call has invalid arguments, or is not allowed in the env's current state."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument has the wrong type. Gymnasium raises `TypeError` for the same call."""


class SaveError(AgentEnvError, RuntimeError):
    """A save cannot be written, or a file is not a complete save that this version can read."""


class EnvError(AgentEnvError, RuntimeError):
    """An env's code failed. The message contains the guest's traceback or last output.

    Attributes:
        fault: The failure that caused this error, or None if there was no single one.
    """

    def __init__(self, *args: object, fault: Fault | None = None) -> None:
        super().__init__(*args)
        self.fault = fault


class EnvAttributeError(EnvError, AttributeError):
    """An env raised `AttributeError` in `call`, `get_attr` or `set_attr`."""


class BackendError(AgentEnvError, RuntimeError):
    """A backend or a feature cannot run on this host. The message describes the fix."""


class ImageError(AgentEnvError, RuntimeError):
    """An image cannot be found, fetched, built or removed."""


class CapacityError(BackendError):
    """The requested envs do not fit in the host's memory or resource limits."""


class SandboxError(AgentEnvError, RuntimeError):
    """A sandbox of a `SandboxPool` has failed. This never reports a command's own failure."""


class SandboxClosedError(SandboxError):
    """The sandbox or its pool is closed, or its guest was lost and could not be restarted."""


class ServiceError(SandboxError):
    """A Compose service did not start or become healthy. The message has the end of its log.

    Attributes:
        service_name: The service's name.
    """

    def __init__(self, message: str, service_name: str = "") -> None:
        super().__init__(message)
        self.service_name = service_name


class ProcessLostError(SandboxError):
    """The guest died during the call. The sandbox continues with its files and no processes."""


class SnapshotError(SandboxError):
    """A snapshot cannot be taken, stored or loaded. The sandbox is unchanged."""


class UnknownUserError(UsageError):
    """The sandbox's /etc/passwd or /etc/group has no such name."""


def create_missing_extra_error(
    extra_name: str, feature: str, module_name: str | None
) -> BackendError:
    """Return an error that says how to install the extra that `feature` requires.

    It lists the extra's packages, because a user who installed a wheel or a git URL has no clone.
    """
    from importlib.metadata import requires

    requirements = (line.partition(";") for line in requires("agentenv-engine") or ())
    packages = [repr(package) for package, _, marker in requirements if repr(extra_name) in marker]
    return BackendError(
        f"{feature} needs {module_name}. Run `pip install {' '.join(packages)}`, "
        f"or in a clone of AgentENV `pip install '.[{extra_name}]'`."
    )


@contextmanager
def require_extra(extra_name: str, feature: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to an error that names the missing extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise create_missing_extra_error(extra_name, feature, error.name) from None

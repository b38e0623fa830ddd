"""The errors that clients receive, and the translation of the sandbox API's errors to them."""

import errno
import logging
from typing import Any

from starlette.requests import ClientDisconnect

from agentenv.errors import (
    AgentEnvError,
    CapacityError,
    ImageError,
    ProcessLostError,
    SandboxClosedError,
    ScenarioError,
    SnapshotError,
    UsageError,
)

logger = logging.getLogger("agentenv")
_RPC_CODES_BY_STATUS = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
}
_STATUSES_BY_ERRNO = {
    errno.ENOENT: 404,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.EROFS: 403,
    errno.ENOSPC: 507,
    errno.EDQUOT: 507,
    errno.EAGAIN: 429,
    errno.EMFILE: 429,
    errno.ENOMEM: 429,
}


class ApiError(Exception):
    """A request failed with the HTTP `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def format_for_rest(self) -> dict[str, Any]:
        return {"code": self.status, "message": str(self)}

    def format_for_rpc(self) -> dict[str, Any]:
        return {"code": _RPC_CODES_BY_STATUS.get(self.status, "internal"), "message": str(self)}


def create_unsupported_error(feature: str) -> ApiError:
    return ApiError(501, f"AgentENV's E2B server does not support {feature}")


def create_stopped_error(reason: str) -> ApiError:
    """Return the error for a call into a sandbox that is not running."""
    # The SDK recognizes this case by the words "was not found".
    return ApiError(502, f"The sandbox was not found: {reason}")


def translate_error(error: Exception) -> ApiError:
    """Return the error to send for `error`. An unexpected one is logged, and its text withheld."""
    match error:
        case ApiError():
            return error
        case ClientDisconnect():
            return ApiError(400, "the client disconnected during its request")
        case SandboxClosedError():
            return create_stopped_error("the sandbox was killed or reached its end of life")
        case ProcessLostError():
            return ApiError(500, str(error))
        case UsageError() | ScenarioError() | CapacityError() | ImageError() | SnapshotError():
            return ApiError(400, str(error))
        case AgentEnvError():
            return ApiError(500, str(error))
        case OSError():
            return ApiError(_STATUSES_BY_ERRNO.get(error.errno or 0, 400), str(error))
    logger.error("an E2B request failed", exc_info=error)
    return ApiError(500, f"unexpected {type(error).__name__}: see the server's log")

"""Errors that both the image builders and the backends raise."""

from agentenv.errors import BackendError, ImageError


class BackendUnavailable(BackendError):
    """The host lacks or forbids something that a backend needs.

    This is the only error after which `backend="auto"` tries a weaker backend.
    """


class OperationCancelled(ImageError):
    """The caller cancelled a pull, a build or an extraction."""

"""Explains an env's error when its likely cause is that the guest has no GPU."""

import re

# torch, JAX, CuPy and MuJoCo raise built-in exception types, so only their text identifies them.
_GPU_TERMS = re.compile(r"cuda|nvidia|nvml|cuinit|(?<![a-z])(gpu|egl|libegl)", re.IGNORECASE)
_SOURCE_LOCATION = re.compile(r'^[ |]*File ".*$', re.MULTILINE)


def format_gpu_hint(error_text: str) -> str:
    """Return a line about `gpus`, or "" unless a traceback or a guest's output mentions a GPU."""
    if not _GPU_TERMS.search(_SOURCE_LOCATION.sub("", error_text)):
        return ""
    return (
        '\nThis guest has no GPU. If the env needs CUDA or EGL, set the option `gpus` to "all" or '
        "to a list of indices, on the sandbox or process backend."
    )

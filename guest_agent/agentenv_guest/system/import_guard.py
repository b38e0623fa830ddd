"""Disable imports in a process that has changed its root directory.

There `sys.path` names either nothing (the sandbox factory) or files that the agent controls (a
task's container). The standard library imports some modules on first use, so those that such a
process needs are imported here.
"""

import array  # noqa: F401  Used by socket.send_fds and socket.recv_fds.
import contextlib
import os
import sys
import warnings  # noqa: F401  Used by os.execvpe.
from collections.abc import Iterator
from typing import NoReturn


class _RejectingFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> NoReturn:
        raise ImportError(
            f"cannot import {name!r} after a change of root directory: import it in {__name__}",
            name=name,
        )


def disable_imports() -> None:
    """Raise ImportError from now on for every module that is not in `sys.modules`."""
    sys.meta_path.insert(0, _RejectingFinder())


@contextlib.contextmanager
def imports_disabled() -> Iterator[None]:
    """Disable imports for a block that restores the root directory before it exits."""
    finders = sys.meta_path.copy()
    disable_imports()
    try:
        yield
    finally:
        sys.meta_path[:] = finders


def print_traceback(error: BaseException) -> None:
    """Write `error` and its causes to descriptor 2.

    Unlike the `traceback` module, this imports nothing and reads no source file.
    """
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    lines = []
    for exception in reversed(chain):
        lines.append("Traceback (most recent call last):\n")
        entry = exception.__traceback__
        while entry:
            code = entry.tb_frame.f_code
            lines.append(
                f'  File "{code.co_filename}", line {entry.tb_lineno}, in {code.co_name}\n'
            )
            entry = entry.tb_next
        lines.append(f"{type(exception).__name__}: {exception}\n")
    os.write(2, "".join(lines).encode(errors="backslashreplace"))

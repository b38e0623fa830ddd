"""Validates the arguments of a sandbox's methods, so that errors name them."""

import math
import os
from collections.abc import Buffer, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from agentenv.errors import ArgumentTypeError, UsageError

type SandboxPath = str | os.PathLike[str]
type Command = str | Sequence[SandboxPath]
_MAX_TERMINAL_SIZE = 0xFFFF


def check_text(name: str, value: Any, allows_empty: bool = False) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{name}: expected a str, got {value!r:.100}")
    if "\0" in text or not (text or allows_empty):
        problem = "cannot contain a NUL character" if text else "cannot be empty"
        raise UsageError(f"{name}: it {problem}, got {text!r:.100}")
    return text


def check_integer(name: str, value: Any, minimum: int, maximum: int = 1 << 62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentTypeError(f"{name}: expected an integer, got {value!r:.100}")
    if not minimum <= int(value) <= maximum:
        bound = f"at least {minimum}" if int(value) < minimum else f"at most {maximum}"
        raise UsageError(f"{name}: expected {bound}, got {value}")
    return int(value)


def check_command(command: Any) -> str | list[str]:
    if isinstance(command, str):
        return check_text("command", command, allows_empty=True)
    if isinstance(command, Buffer) or not isinstance(command, Sequence):
        raise ArgumentTypeError(f"command: expected a str or a list of str, got {command!r:.100}")
    if not command:
        raise UsageError("command: the list cannot be empty")
    return [check_text(f"command[{index}]", item, index > 0) for index, item in enumerate(command)]


def check_env(env: Any) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise ArgumentTypeError(f"env: expected a dict of str, got {type(env).__name__}")
    for name in env:
        if "=" in check_text("a name in env", name):
            raise UsageError(f"env: a name cannot contain '=', got {name!r:.100}")
    return {name: check_text(f"env[{name!r}]", value, True) for name, value in env.items()}


def check_user(user: Any) -> str | None:
    if user is None:
        return None
    return str(check_integer("user", user, 0)) if type(user) is int else check_text("user", user)


def check_timeout(timeout: Any) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise ArgumentTypeError(f"timeout: expected seconds or None, got {timeout!r:.100}")
    if not float(timeout) > 0:
        raise UsageError(f"timeout: expected a positive number of seconds, got {timeout}")
    return float(timeout)


def check_terminal_size(rows: Any, columns: Any) -> list[int]:
    sizes = {"rows": rows, "columns": columns}
    return [check_integer(name, size, 0, _MAX_TERMINAL_SIZE) for name, size in sizes.items()]


def convert_data(data: Any, name: str = "data") -> bytes:
    """Return `data` as bytes. A str is encoded as UTF-8."""
    if isinstance(data, str):
        return data.encode()
    if not isinstance(data, Buffer):
        raise ArgumentTypeError(f"{name}: expected bytes or a str, got {type(data).__name__}")
    return bytes(data)

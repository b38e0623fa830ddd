"""Validates one Compose file, and converts each short form in it to the long form.

In the result, everything that Compose merges by key is a dict, so files merge recursively.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from agentenv.scenario import scalars
from agentenv.task_envs.compose.interpolation import Interpolator
from agentenv.utils.text import format_suggestion
from agentenv_guest.tasks.compose.spec import COMPLETED, HEALTHY, STARTED

_NAME_PATTERN = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9._-]{0,62}")
# A command string runs without a shell. Compose drops it from the first operator or comment on.
_COMMAND_TOKEN_PATTERN = re.compile(
    r"""\\.|"(?:\\.|[^"\\])*+"?|'[^']*+'?|(?P<end>[;&|<>]|(?<!\S)(?:\d>|#))""", re.DOTALL
)
_PORTS_PATTERN = re.compile(r"\d{1,5}(-\d{1,5})?(/(tcp|udp))?", re.ASCII | re.IGNORECASE)
_DURATION_PART_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)", re.ASCII)
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_MAX_DURATION_SECONDS = 86_400
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off"), False
)
_CONDITIONS = STARTED, HEALTHY, COMPLETED


class DocumentError(ValueError):
    """The message starts with the key."""


@dataclass(frozen=True)
class _Node:
    """A value and its key. Variables are expanded when it is read as text."""

    value: Any
    key: str
    interpolator: Interpolator | None

    def create_error(self, message: str) -> DocumentError:
        return DocumentError(f"{self.key or 'the top level'}: {message}.")

    def create_value_error(self, expected: str) -> DocumentError:
        """Show the value as it is written, because a variable may hold a secret."""
        return self.create_error(f"expected {expected}, got {self.value!r:.80}")

    def get_child(self, key: object, value: Any) -> _Node:
        return _Node(value, f"{self.key}.{key!s:.80}".removeprefix("."), self.interpolator)

    def read_text(self) -> str:
        if not isinstance(self.value, str) or "\0" in self.value:
            raise self.create_value_error("a string")
        try:
            return self.interpolator.expand(self.value) if self.interpolator else str(self.value)
        except ValueError as error:
            raise self.create_error(str(error)) from None

    def read_list(self) -> list[_Node]:
        if not isinstance(self.value, list):
            raise self.create_value_error("a list")
        return [self.get_child(index, item) for index, item in enumerate(self.value)]

    def read_mapping(self) -> dict[str, _Node]:
        if not isinstance(self.value, dict | None):
            raise self.create_value_error("a mapping")
        return {str(key): self.get_child(key, item) for key, item in (self.value or {}).items()}

    def read_fields(self, readers: Mapping[str, Callable[[_Node], Any]]) -> dict[str, Any]:
        """Read each key with its reader. A null counts as omitted, and `x-` keys are ignored."""
        nodes = {key: node for key, node in self.read_mapping().items() if key[:2] != "x-"}
        if unknown_keys := [key for key in nodes if key not in readers]:
            hint = format_suggestion(unknown_keys[0], readers) if len(unknown_keys) == 1 else ""
            raise DocumentError(
                f"{', '.join(nodes[key].key for key in unknown_keys[:20])}: AgentENV does not "
                f"support this Compose key.{hint} It supports {', '.join(readers)}."
            )
        return {key: readers[key](node) for key, node in nodes.items() if node.value is not None}


def _read_choice(choices: Collection[str]) -> Callable[[_Node], str]:
    def read_choice(node: _Node) -> str:
        if (text := node.read_text()) not in choices:
            raise node.create_value_error(" or ".join(choices))
        return text

    return read_choice


def _read_boolean(node: _Node) -> bool:
    if (value := _BOOLEANS.get(node.read_text().lower())) is None:
        raise node.create_value_error("true or false")
    return value


def _read_count(node: _Node) -> int:
    if not re.fullmatch(r"\d{1,6}", text := node.read_text(), re.ASCII):
        raise node.create_value_error("an integer from 0 to 999999")
    return int(text)


def _read_duration(node: _Node) -> float:
    text = node.read_text()
    parts = _DURATION_PART_PATTERN.findall(text) if len(text) < 100 else []
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    is_valid = text == "0" or (parts and "".join(map("".join, parts)) == text)
    if not is_valid or seconds > _MAX_DURATION_SECONDS:
        raise node.create_value_error("a duration of at most 24h, such as 500ms, 10s or 1m30s")
    return seconds


def _read_absolute_path(node: _Node, path: str | None = None) -> str:
    if not (path := node.read_text() if path is None else path).startswith("/"):
        raise node.create_value_error("an absolute path in the container")
    return "/" + posixpath.normpath(path).lstrip("/")


def _read_argv(node: _Node) -> list[str]:
    if isinstance(node.value, list):
        return [item.read_text() for item in node.read_list()]
    text = node.read_text()
    for token in _COMMAND_TOKEN_PATTERN.finditer(text):
        if token["end"]:
            text = text[: token.start()]
            break
    try:
        return shlex.split(text)
    except ValueError:
        raise node.create_value_error("a command whose quotes are closed") from None


def _read_variables(node: _Node) -> dict[str, str | None]:
    """Read `environment` or `args`. A name without a value gets the variable's, or else None."""
    variables: dict[str, str | None] = {}
    if isinstance(node.value, list):
        for item in node.read_list():
            name, has_value, value = item.read_text().partition("=")
            variables[name] = value if has_value else None
    else:
        for name, item in node.read_mapping().items():
            variables[name] = None if item.value is None else item.read_text()
    given_values = node.interpolator.variables if node.interpolator else {}
    for name in variables:
        if not re.fullmatch(r"[^=\s\x00]+", name):
            raise node.create_error(f"{name!r:.80} is not the name of a variable")
    return {
        name: given_values.get(name) if value is None else value
        for name, value in variables.items()
    }


def _read_build(node: _Node) -> dict[str, Any]:
    if isinstance(node.value, str):
        return {"context": node.read_text()}
    text_readers = dict.fromkeys(("context", "dockerfile", "target"), _Node.read_text)
    return node.read_fields(text_readers | {"args": _read_variables})


def _read_dependencies(node: _Node) -> dict[str, dict[str, Any]]:
    if isinstance(node.value, list):
        return {item.read_text(): {"condition": STARTED} for item in node.read_list()}
    readers = {
        "condition": _read_choice(_CONDITIONS),
        "required": _read_boolean,
        "restart": _read_boolean,  # It applies only to Compose's own update and restart commands.
    }
    return {name: item.read_fields(readers) for name, item in node.read_mapping().items()}


def _read_health_test(node: _Node) -> list[str]:
    if not isinstance(node.value, list):
        return ["CMD-SHELL", node.read_text()]
    match test := _read_argv(node):
        case ["NONE"] | ["CMD" | "CMD-SHELL", _, *_]:
            return test
    raise node.create_value_error("a string, [NONE], or a list that starts with CMD or CMD-SHELL")


def _read_health_check(node: _Node) -> dict[str, Any]:
    durations = "interval", "timeout", "start_period", "start_interval"
    readers = {"test": _read_health_test, "retries": _read_count, "disable": _read_boolean}
    return node.read_fields(readers | dict.fromkeys(durations, _read_duration))


def _read_exposed_ports(node: _Node) -> None:
    """As in Docker, the list is documentation: the other services can reach every port."""
    for item in node.read_list():
        if not _PORTS_PATTERN.fullmatch(item.read_text()):
            raise item.create_value_error("a port or a range, such as 8000 or 8000-8010/tcp")


def _read_volume_mount(node: _Node) -> dict[str, Any]:
    fields: dict[str, Any]
    if isinstance(node.value, dict):
        fields = node.read_fields(
            {
                "type": _read_choice(["volume"]),
                "source": _Node.read_text,
                "target": _Node.read_text,
                "read_only": _read_boolean,
            }
        )
    else:
        match node.read_text().split(":"):
            case [target]:
                fields = {"target": target}
            case [source, target, *_] if source[:1] in "./~":
                fields = {"source": source or ".", "target": target}
            case [source, target, *modes] if modes in ([], ["ro"], ["rw"]):
                fields = {"source": source, "target": target, "read_only": modes == ["ro"]}
            case _:
                raise node.create_value_error("NAME:PATH, NAME:PATH:ro or NAME:PATH:rw")
    if (source := fields.get("source", "")).startswith((".", "/", "~")):
        raise node.create_error(
            f"AgentENV does not support the bind mount {node.value!r:.80}. Use a named volume, or "
            "COPY the files in a Dockerfile"
        )
    target = _read_absolute_path(node, fields.get("target", ""))
    if target.split("/")[1] in ("", "proc", "sys") or target == "/dev":
        raise node.create_error(f"a volume cannot be mounted on {target}")
    return {"source": source, "target": target, "read_only": fields.get("read_only", False)}


def _read_volume_mounts(node: _Node) -> dict[str, dict[str, Any]]:
    return {mount["target"]: mount for mount in map(_read_volume_mount, node.read_list())}


_SERVICE_READERS: dict[str, Callable[[_Node], Any]] = {
    "image": _Node.read_text,
    "build": _read_build,
    "command": _read_argv,
    "entrypoint": _read_argv,
    "user": _Node.read_text,
    "working_dir": _read_absolute_path,
    "init": _read_boolean,  # Every container has an init process.
    "environment": _read_variables,
    "depends_on": _read_dependencies,
    "healthcheck": _read_health_check,
    "expose": _read_exposed_ports,
    "volumes": _read_volume_mounts,
}


def _read_services(node: _Node) -> dict[str, dict[str, Any]]:
    services = {}
    for name, item in node.read_mapping().items():
        if not _NAME_PATTERN.fullmatch(name):
            raise item.create_error("expected a name of at most 63 letters, digits and `._-`")
        services[name] = item.read_fields(_SERVICE_READERS)
        if (marker := item.read_mapping().get("x-default")) and marker.value is not None:
            services[name]["x-default"] = _read_boolean(marker)
    return services


def _read_volumes(node: _Node) -> dict[str, dict[str, Any]]:
    readers = {"driver": _read_choice(["local"])}
    return {name: item.read_fields(readers) for name, item in node.read_mapping().items()}


def read_document(document: Any, interpolator: Interpolator | None) -> dict[str, Any]:
    """Return the long form of a file whose scalars are all text, or raise DocumentError."""
    readers = {
        "services": _read_services,
        "volumes": _read_volumes,
        "name": _Node.read_text,
        "version": _Node.read_text,
    }
    return _Node(scalars.resolve_nulls(document), "", interpolator).read_fields(readers)


def merge_documents(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: merge_documents(base.get(key), value) for key, value in override.items()}

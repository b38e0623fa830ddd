"""Keeps the spelling of a scenario's unquoted scalars, so that a text field gets `022`, not 22.

Only the schema says whether a scalar is text, so the parsers produce `SourceScalar`s. A text field
reads one as a str. A numeric field, and a Gymnasium env's `config`, read its parsed value.
"""

import re
import tomllib
from functools import cache
from typing import Any, Self

_TOML_NUMBER_PATTERN = re.compile(
    r"(?<=[=\[,\s])[+-]?(?:\d[\w.+-]*+|inf|nan)(?=[ \t\r]*+(?:[,\]}#\n]|\Z))", re.ASCII
)
_YAML_SCALAR_TYPES = ("null", "bool", "int", "float", "timestamp")


class SourceScalar(str):
    """The text of a scalar whose parsed `value` is not a string."""

    value: Any

    @classmethod
    def create(cls, text: str, value: Any) -> Self:
        scalar = cls(text)
        scalar.value = value
        return scalar

    def __repr__(self) -> str:
        return str(self)  # Error messages show it as it was written, without quotes.


def get_parsed_value(value: Any) -> Any:
    """Return `value` with each `SourceScalar` in it replaced by its parsed value."""
    match value:
        case SourceScalar():
            return value.value
        case dict():
            return {get_parsed_value(key): get_parsed_value(item) for key, item in value.items()}
        case list() | tuple() | set():
            return type(value)(map(get_parsed_value, value))
    return value


def resolve_nulls(value: Any) -> Any:
    """Replace YAML's nulls with None. In an `env_vars` table, `null` and `~` remain text."""
    match value:
        case SourceScalar(value=None):
            return None
        case dict():
            return {key: _resolve_item_nulls(key, item) for key, item in value.items()}
        case list():
            return [*map(resolve_nulls, value)]
    return value


def _resolve_item_nulls(key: Any, item: Any) -> Any:
    return item if key == "env_vars" and isinstance(item, dict) else resolve_nulls(item)


@cache
def create_yaml_constructor_class() -> type:
    """Return a safe ruamel.yaml constructor that produces `SourceScalar`s."""
    from ruamel.yaml.constructor import SafeConstructor

    def construct_scalar(constructor: Any, node: Any) -> Any:
        try:
            value = SafeConstructor.yaml_constructors[node.tag](constructor, node)
        except ValueError, KeyError:  # It only resembles its type, as the date 2024-13-45 does.
            return node.value
        return SourceScalar.create(node.value, value) if node.value else value

    class SourceConstructor(SafeConstructor):
        pass

    for type_name in _YAML_SCALAR_TYPES:
        SourceConstructor.add_constructor(f"tag:yaml.org,2002:{type_name}", construct_scalar)
    SourceConstructor.add_constructor("tag:yaml.org,2002:value", SafeConstructor.construct_yaml_str)
    return SourceConstructor


def parse_toml_with_spellings(text: str) -> Any:
    """Parse TOML, with each number as a `SourceScalar`.

    tomllib has no hook for integers. So a copy of `text` is also parsed, in which each number is
    replaced by its index. Replacements inside the copy's strings and comments are never read.
    """
    spellings: list[str] = []

    def replace_with_index(match: re.Match[str]) -> str:
        spellings.append(match[0])
        return str(len(spellings) - 1)

    def attach_spellings(value: Any, indices: Any) -> Any:
        if isinstance(value, dict):
            items = map(attach_spellings, value.values(), indices.values(), strict=True)
            return dict(zip(value, items, strict=True))
        if isinstance(value, list):
            return [*map(attach_spellings, value, indices, strict=True)]
        if type(value) in (int, float):
            return SourceScalar.create(spellings[indices], value)
        return value

    document = tomllib.loads(text)
    indexed_text = _TOML_NUMBER_PATTERN.sub(replace_with_index, text)
    return attach_spellings(document, tomllib.loads(indexed_text))

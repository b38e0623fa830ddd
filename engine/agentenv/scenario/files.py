"""Parses and validates scenario files in TOML or YAML."""

import glob
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from agentenv.errors import ScenarioError
from agentenv.scenario import scalars
from agentenv.scenario.model import EnvironmentConfig, Options, merge_options, validate_model
from agentenv.scenario.team import TeamConfig
from agentenv.utils.text import escape_controls, format_suggestion
from agentenv_guest.tasks import ENTRY_POINTS as TASK_ENVS

SUFFIXES = (".toml", ".yaml", ".yml")
MAX_FILE_BYTES = 1 << 20
MAX_EXPANDED_LENGTH = 4 << 20  # The length of a YAML document after its aliases are expanded.
MAX_DEPTH = 32
MAX_ENVIRONMENTS = 10_000
# tomllib's time and memory are quadratic in the number of parts of a dotted key, so a key with
# this many parts is rejected before parsing.
_LONG_DOTTED_KEY_PATTERN = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){128}"""
)
_OPTION_TABLES = ("chaos", "monitoring")  # These options are also accepted at the top level.
_TOP_LEVEL_KEYS = ("global", "environments", *_OPTION_TABLES, "team")


def make_file_error(path: Path, message: str) -> ScenarioError:
    return ScenarioError(escape_controls(f"{path}: {message}"))


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY_PATTERN.search(text):
        raise RecursionError
    return scalars.parse_toml_with_spellings(text)


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    @cache
    def get_expanded_length(node: Any) -> int:
        """Return the length of a node, or of a mapping's key-value pair, with aliases expanded."""
        content = node if isinstance(node, tuple) else node.value
        if isinstance(content, str):
            return 1 + len(content)
        return 1 + sum(map(get_expanded_length, content))

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = scalars.create_yaml_constructor_class()
    try:
        if (root := yaml.compose(text)) is None:
            return None
        if get_expanded_length(root) > MAX_EXPANDED_LENGTH:
            raise ValueError(
                f"aliases may expand the document to at most {MAX_EXPANDED_LENGTH:,} bytes"
            )
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        message = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{message} (at line {error.problem_mark.line + 1})") from None
    except YAMLError as error:
        raise ValueError(str(error)) from None


def _measure_depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_measure_depth, children), default=0)


def read_document(path: Path) -> Any:
    """Parse a TOML or YAML file.

    Raises:
        ScenarioError: The file is unreadable, malformed, too large or too deeply nested.
    """
    return scalars.get_parsed_value(read_source_document(path))


def read_source_document(path: Path) -> Any:
    """Parse a file as `read_document` does, but keep the spelling of its scalars."""
    if path.suffix.lower() not in SUFFIXES:
        raise make_file_error(path, "a scenario's file name must end in .toml, .yaml or .yml.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        sibling_names = [
            name for name in glob.glob("*", root_dir=path.parent) if name.endswith(SUFFIXES)
        ]
        hint = "" if os.path.exists(path) else format_suggestion(path.name, sibling_names)
        raise make_file_error(path, f"{error.strerror}.{hint}") from None
    if len(data) > MAX_FILE_BYTES:
        raise make_file_error(path, f"the file may have at most {MAX_FILE_BYTES:,} bytes.")
    try:
        text = data.decode("utf-8-sig")
        document = _parse_toml(text) if path.suffix.lower() == ".toml" else _parse_yaml(text)
        if _measure_depth(document) > MAX_DEPTH:
            raise RecursionError
    except UnicodeDecodeError as error:
        message = f"byte {error.start} is not valid UTF-8. Save the file as UTF-8."
        raise make_file_error(path, message) from None
    except (ValueError, TypeError) as error:
        hint = ""
        # Text that is copied from a web page often contains no-break spaces.
        if (index := text.find("\N{NO-BREAK SPACE}")) >= 0:
            line_number = text.count("\n", 0, index) + 1
            hint = f" Line {line_number} has a no-break space; replace it with a regular space."
        raise make_file_error(path, f"{error}.{hint}") from None
    except RecursionError:
        raise make_file_error(path, f"values may be nested at most {MAX_DEPTH} deep.") from None
    return document


def _normalize_table(path: Path, name: str, value: Any) -> dict[str, Any]:
    """Return `value` as a dict without null values. A YAML key with no value counts as omitted."""
    if not isinstance(value, dict | None):
        type_name = type(scalars.get_parsed_value(value)).__name__
        message = f"{name}: expected a table of keys, got {type_name}."
        raise make_file_error(path, message)
    return {str(key): item for key, item in (value or {}).items() if item is not None}


def _read_top_level(path: Path) -> dict[str, Any]:
    return _normalize_table(
        path, "the top level", scalars.resolve_nulls(read_source_document(path))
    )


def _read_sections(path: Path) -> tuple[dict[str, Any], list[Any]]:
    """Return the unvalidated global options and `environments` entries of a scenario."""
    document = _read_top_level(path)
    for key in document:
        if key not in _TOP_LEVEL_KEYS:
            fallback_hint = f" The top-level keys are {', '.join(_TOP_LEVEL_KEYS)}."
            hint = format_suggestion(key, _TOP_LEVEL_KEYS) or fallback_hint
            raise make_file_error(path, f"{key}: unknown key.{hint}")
    entries = document.get("environments")
    if not isinstance(entries, list) or not entries:
        example = "[[environments]]" if path.suffix.lower() == ".toml" else "- env: CartPole-v1"
        raise make_file_error(
            path, f"environments: expected a list of one or more entries like `{example}`."
        )
    if len(entries) > MAX_ENVIRONMENTS:
        raise make_file_error(
            path,
            f"environments: expected at most {MAX_ENVIRONMENTS:,}, got {len(entries):,}. "
            "For many envs of one kind, use `count`.",
        )
    option_tables = {name: document[name] for name in _OPTION_TABLES if name in document}
    return option_tables | _normalize_table(path, "global", document.get("global")), entries


def load_team(path: Path) -> TeamConfig:
    """Return the scenario's validated `[team]` table, or the defaults if it has none."""
    table = _normalize_table(path, "team", _read_top_level(path).get("team"))
    return validate_model(TeamConfig, table, f"{path}: team.")


def load_environments(
    path: Path, overrides: Mapping[str, Any] | None = None
) -> list[EnvironmentConfig]:
    """Return the scenario's environments, each with a unique id.

    An environment's own keys take precedence over `[global]`, and `overrides` over both.

    Raises:
        ScenarioError: The scenario is invalid. The message has one line per error.
    """
    global_table, entries = _read_sections(path)
    base_directory = path.absolute().parent
    override_fields = validate_model(Options, overrides or {}).get_explicit_fields()
    errors = []
    global_fields = {}
    try:
        global_options = validate_model(Options, global_table, f"{path}: global.", base_directory)
        global_fields = global_options.get_explicit_fields()
    except ScenarioError as error:
        errors.append(re.sub(rf": global\.(?={'|'.join(_OPTION_TABLES)})", ": ", str(error)))

    environments: dict[str, EnvironmentConfig] = {}
    first_env_id = 0
    for index, entry in enumerate(entries):
        entry_name = f"environments[{index}]"
        try:
            table = _normalize_table(path, entry_name, entry)
            if "image" in table or "image" in global_table:
                table = {"env": "Shell-v0"} | table
            config = validate_model(
                EnvironmentConfig, table, f"{path}: {entry_name}.", base_directory
            )
        except ScenarioError as error:
            errors.append(str(error))
            continue
        fields = merge_options(global_fields, config.get_explicit_fields())
        if config.env not in TASK_ENVS and "config" in fields:  # It has no schema.
            fields["config"] = scalars.get_parsed_value(fields["config"])
        fields = merge_options(fields, override_fields)
        if config.env not in TASK_ENVS and not (config.image or "image" in override_fields):
            fields.pop("image", None)  # A global image applies only to task envs.
        # A shared seed is offset by the preceding envs, so that no two envs get the same seed.
        if fields.get("seed") is not None and (config.seed is None or "seed" in override_fields):
            fields["seed"] += first_env_id
        first_env_id += config.count
        default_id = f"{config.env}-{index}" if config.env in environments else config.env
        fields["id"] = config.id or default_id
        if fields["id"] in environments:
            message = f"{entry_name}.id: {fields['id']!r} is used twice."
            errors.append(str(make_file_error(path, message)))
        environments[fields["id"]] = config.model_copy(update=fields)
    if errors:
        raise ScenarioError("\n".join(errors))
    return list(environments.values())

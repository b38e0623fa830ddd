"""Defines the arguments and options that several commands share."""

import os
from pathlib import Path

import click

from agentenv.errors import ScenarioError
from agentenv.utils.text import escape_controls

BACKEND_HELP = "Backend: auto, firecracker, sandbox or process."
EXIT_INTERRUPTED = 130  # The exit status after Ctrl-C.


def _parse_scenario(context: click.Context, parameter: click.Parameter, value: str) -> Path | str:
    """Return `value` as a Path if it names a file or directory, or unchanged if it names an env.

    A slash does not imply a path, because env ids such as ALE/Pong-v5 contain one. A dot does,
    except in the module of a `module:attribute` reference.
    """
    module, colon, attribute = value.partition(":")
    if module.endswith(".py") and os.path.isfile(module):
        example = f"{Path(module).stem}:{attribute or 'MyEnv'}"
        message = f"{value}: run from the file's directory, and name the env as in {example}."
        raise ScenarioError(escape_controls(message))
    if os.path.exists(value) or (not colon and ("." in value or value.startswith("/"))):
        return Path(value)
    return value


def _parse_gpus(context: click.Context, parameter: click.Parameter, value: str | None) -> object:
    """Return the value of the `gpus` option. The options' schema reports an invalid one."""
    parts = [part.strip() for part in (value or "").split(",")]
    return list(map(int, parts)) if all(part.isdecimal() for part in parts) else value


gpus_option = click.option(
    "--gpus",
    metavar="INDICES",
    callback=_parse_gpus,
    help="GPUs to spread over the guests: all, or indices such as 0,1.",
)
scenario_argument = click.argument("scenario", callback=_parse_scenario)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

"""Defines `agentenv serve`, which starts the OpenEnv server or the E2B server."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from agentenv.cli.options import BACKEND_HELP, json_option
from agentenv.errors import ScenarioError, create_missing_extra_error

_PATH = click.Path(path_type=Path)


def _add_limit_option[F: Callable[..., Any]](
    name: str, default: int, text: str
) -> Callable[[F], F]:
    return click.option(name, type=click.IntRange(1), default=default, help=f"E2B: {text}")


def _create_settings[T](settings_type: type[T], api: str, options: dict[str, Any]) -> T:
    """Return the settings for `api`, and refuse the options of the other API."""
    context = click.get_current_context()
    field_names = inspect.signature(settings_type).parameters
    for parameter in context.command.params:
        name = parameter.name or ""
        is_given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if is_given and name in options and name not in field_names:
            raise ScenarioError(f"--api {api} does not take {parameter.opts[0]}.")
    return settings_type(**{name: options[name] for name in field_names})


@click.command("serve", context_settings={"show_default": True})
@click.argument("scenario", type=_PATH, required=False)
@click.option(
    "--api", type=click.Choice(["openenv", "e2b"]), default="openenv", help="Protocol to serve."
)
@click.option("--backend", help=BACKEND_HELP)
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    help="Port to listen on; 0 selects a free port.",
)
@click.option(
    "--token-file",
    type=_PATH,
    help="File that holds the token (default: $AGENTENV_TOKEN, or generate and print one).",
)
@click.option(
    "--no-token", is_flag=True, help="Disable authentication for every program on this host."
)
@click.option("--tls-cert", type=_PATH, help="PEM file with the certificate chain, for HTTPS.")
@click.option("--tls-key", type=_PATH, help="PEM file with the key, unless --tls-cert has it.")
@click.option(
    "--id", "only", metavar="ID", help="OpenEnv: environment to serve, if the file has several."
)
@click.option(
    "--sessions",
    type=click.IntRange(1),
    help="OpenEnv: maximum number of sessions (default: the environment's count).",
)
@click.option(
    "--lease",
    metavar="SECONDS",
    default=600.0,
    help="OpenEnv: end a session after its client has been idle for this long.",
)
@click.option(
    "--max-message-mb",
    type=click.IntRange(1),
    default=8,
    help="OpenEnv: maximum size of a client message.",
)
@click.option("--image", help="E2B: image of the template `base` (default: the host's programs).")
@click.option(
    "--image-metadata-key",
    metavar="KEY",
    help="E2B: metadata key whose value replaces the image of a sandbox from `base`.",
)
@click.option(
    "--registry",
    "registries",
    metavar="HOST",
    multiple=True,
    help="E2B: registry that clients' images may be pulled from, such as docker.io. Repeatable.",
)
@click.option(
    "--network",
    type=click.Choice(["none", "public"]),
    default="none",
    help="E2B: whether sandboxes and builds may reach every public host.",
)
@click.option(
    "--allow-domain",
    "allowed_domains",
    metavar="HOST",
    multiple=True,
    help="E2B: host that sandboxes and builds may reach. Repeatable.",
)
@click.option(
    "--state-dir",
    "state_directory",
    type=_PATH,
    help="E2B: directory for templates, snapshots and paused sandboxes "
    "(default: ~/.local/state/agentenv/e2b).",
)
@_add_limit_option("--max-sandboxes", 4096, "maximum number of sandboxes, with paused ones.")
@click.option(
    "--spare-sandboxes",
    type=click.IntRange(min=0),
    default=2,
    help="E2B: number of sandboxes that start ahead of demand.",
)
@_add_limit_option("--memory-mb", 1024, "memory of a sandbox whose client names no size.")
@_add_limit_option("--max-memory-mb", 16384, "maximum memory that a client may request.")
@_add_limit_option("--disk-mb", 10240, "limit on the files that a sandbox writes.")
@_add_limit_option("--max-processes", 1024, "limit on a sandbox's processes and threads.")
@_add_limit_option("--max-upload-mb", 10240, "maximum size of an upload.")
@_add_limit_option("--start-timeout", 120, "seconds that a guest may take to start or to answer.")
@json_option
def run_server(api: str, as_json: bool, **options: Any) -> None:
    """Serve a scenario to OpenEnv clients, or sandboxes to E2B clients.

    \b
      agentenv serve scenarios/shell.toml
      agentenv serve --api e2b --image debian:12
    """
    module_names = ("starlette", "uvicorn", "python_multipart" if api == "e2b" else "websockets")
    if missing := [name for name in module_names if not find_spec(name)]:
        raise create_missing_extra_error("serve", "`agentenv serve`", missing[0])

    def print_summary(format_summary: Callable[[Any], str], summary: dict[str, Any]) -> None:
        click.echo(json.dumps(summary) if as_json else format_summary(summary))

    if api == "e2b":
        from agentenv.serving.e2b import server as e2b_server
        from agentenv.serving.e2b.settings import E2bSettings

        e2b_settings = _create_settings(E2bSettings, api, options)
        e2b_server.serve(e2b_settings, partial(print_summary, e2b_server.format_summary))
    else:
        from agentenv.serving import server

        if options["scenario"] is None:
            raise click.UsageError(
                "Missing argument 'SCENARIO', which only --api e2b does not take."
            )
        settings = _create_settings(server.ServerSettings, api, options)
        server.serve(settings, partial(print_summary, server.format_summary))

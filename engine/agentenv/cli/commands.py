"""Defines the `agentenv` command. Subcommands import lazily, so that `--help` is fast."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from agentenv.cli.doctor import diagnose_host
from agentenv.cli.evaluate import evaluate_policy
from agentenv.cli.image import manage_images
from agentenv.cli.options import (
    BACKEND_HELP,
    EXIT_INTERRUPTED,
    gpus_option,
    json_option,
    scenario_argument,
)
from agentenv.cli.report import generate_report
from agentenv.cli.runs import list_runs, show_logs
from agentenv.cli.serve import run_server
from agentenv.errors import AgentEnvError, ScenarioError


class _ErrorHandlingGroup(click.Group):
    """Turns an AgentEnvError or Ctrl-C into a message and an exit status, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        as_json = "--json" in context.args
        try:
            return super().invoke(context)
        except AgentEnvError as error:
            if as_json:
                click.echo(json.dumps({"error": str(error)}))
            click.echo(f"error: {error}", err=True)
            sys.exit(2 if isinstance(error, ScenarioError) else 1)
        except KeyboardInterrupt:
            sys.exit(EXIT_INTERRUPTED)


@click.group(cls=_ErrorHandlingGroup)
@click.version_option(package_name="agentenv-engine")
def main() -> None:
    """Run reinforcement-learning environments, each in its own sandbox or microVM.

    To try it: agentenv run GridWorld-v0 --envs 16 --episodes 200
    """


@main.command("check")
@scenario_argument
@click.option(
    "--oracle",
    is_flag=True,
    help="Also check that each Harbor task scores 1 with its solution and 0 with no action.",
)
@click.option(
    "--audit",
    is_flag=True,
    help="Also try known cheats on each Harbor task, and report those that pay.",
)
@click.option("--backend", help="Backend for --oracle and --audit: auto, firecracker or sandbox.")
@gpus_option
@json_option
def check_scenario(
    scenario: Path | str, oracle: bool, audit: bool, as_json: bool, **options: Any
) -> None:
    """Validate a scenario file, an env id, a Harbor task or a directory of tasks."""
    from agentenv.cli import check
    from agentenv.scheduler.plan import plan_unbuilt_groups

    overrides = {name: value for name, value in options.items() if value is not None}
    groups = plan_unbuilt_groups(scenario, None, overrides)
    summary = check.summarize_scenario(scenario, groups, overrides)
    if oracle:
        from agentenv.cli.oracle import check_tasks

        summary["tasks"] = check_tasks(groups)
    if audit:
        from agentenv.cli.audit import audit_tasks

        summary["audit"] = audit_tasks(groups)
    if as_json:
        click.echo(json.dumps(summary))
    else:
        check.print_summary(summary)
    if not all(task["passed"] for key in ("tasks", "audit") for task in summary.get(key, ())):
        sys.exit(1)


@main.command("run")
@scenario_argument
@click.option(
    "--policy",
    "policy_name",
    metavar="MODULE:CALLABLE",
    help="Function that maps an observation to an action.",
)
@click.option(
    "--envs", "env_count", type=click.IntRange(1, 2**31), help="Override each environment's count."
)
@click.option(
    "--episodes", type=click.IntRange(1), help="Episodes per environment (default: one per env)."
)
@click.option(
    "--steps", "max_steps", type=click.IntRange(1), help="Stop after this many steps in total."
)
@click.option("--id", "group_id", metavar="ID", help="Run only the environment with this id.")
@click.option("--backend", help=BACKEND_HELP)
@gpus_option
@click.option("--seed", type=int, help="Override the scenario's seeds.")
@click.option("--run-dir", type=click.Path(), help="Directory for saves and the envs' artifacts.")
@click.option("--resume", is_flag=True, help="Resume from the run directory's save, if it has one.")
@click.option(
    "--save-every",
    "save_interval",
    metavar="SECONDS",
    type=click.FloatRange(0),
    default=60.0,
    help="Interval between saves to the run directory (default: 60).",
)
@json_option
def start_run(
    scenario: Path | str,
    policy_name: str | None,
    env_count: int | None,
    max_steps: int | None,
    group_id: str | None,
    resume: bool,
    save_interval: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a scenario, with random actions unless a policy is given.

    SCENARIO is a TOML or YAML file, a directory of Harbor tasks, or an env:

    \b
      agentenv run GridWorld-v0 --envs 16 --episodes 200
      agentenv run CartPole-v1 --policy my_agent:act
      agentenv run my_module:MyEnv
    """
    from agentenv.cli import run, run_summary

    overrides = {name: value for name, value in options.items() if value is not None}
    summary = run.run_scenario(
        scenario, overrides, group_id, env_count, policy_name, max_steps, resume, save_interval
    )
    if as_json:
        click.echo(json.dumps(summary))
    else:
        run_summary.print_summary(summary)
    if summary["interrupted"]:
        sys.exit(EXIT_INTERRUPTED)
    if any(map(run_summary.has_biased_score, summary["environments"])):
        sys.exit(1)


@main.command("install")
@click.argument("component", type=click.Choice(["firecracker", "kernel"]))
@click.option("--mirror", metavar="URL", help="Mirror of Firecracker's release downloads.")
@json_option
def install_component(component: str, mirror: str | None, as_json: bool) -> None:
    """Download Firecracker's official release, or Debian's cloud kernel, into the cache."""
    from agentenv.backends.firecracker import release
    from agentenv.images import kernel

    if component == "kernel":
        path = kernel.download_kernel()
    else:
        path = release.install_release(mirror or release.RELEASES_URL)
    click.echo(json.dumps({"installed": str(path)}) if as_json else f"installed {path}")


for command in (
    diagnose_host,
    evaluate_policy,
    generate_report,
    list_runs,
    manage_images,
    run_server,
    show_logs,
):
    main.add_command(command)
for command in main.commands.values():  # By default, click truncates each summary to one line.
    command.short_help = (command.help or "").partition("\n\n")[0]

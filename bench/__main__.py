"""The command line of the benchmarks."""

import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import click

from agentenv.scenario.model import ChaosFaultName
from bench import (
    chaos,
    learning,
    lifecycle,
    operating,
    recovery,
    report,
    scale,
    serving,
    soak,
    step,
    survey,
    tasks,
    trainers,
)
from bench.firecracker import command as firecracker
from bench.harness.runner import BenchmarkRunner, Comparison, print_comparisons
from bench.sandboxes import command as sandboxes
from bench.task_sets import concurrency, disks, empty_shell, forks, images, kills
from bench.task_sets.workload import QUICK_SIZES, Sizes

_BACKENDS = click.Choice(["sandbox", "firecracker", "process"])
_TASK_ENV_SECTIONS = ("step", "reset", "memory", "api", "miniwob")
_TASK_SET_SECTIONS = (
    "layers",
    "first-observation",
    "disk",
    "fork",
    "further-fork",
    "trivial-step",
    "kills",
    "concurrency",
)


def _add_runner_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--backend", type=_BACKENDS, default="sandbox"),
        click.option("--rounds", type=click.IntRange(1), default=3),
        click.option("--seconds", default=2.0, help="Stepping time per trial."),
    ):
        command = option(command)
    return command


def _run_sections(sections: Mapping[str, Iterable[Comparison]], only: str | None) -> None:
    """Run and print the section named `only`, or all of them. Each section is a lazy iterable."""
    print_comparisons(
        [row for name, rows in sections.items() if only in (None, name) for row in rows]
    )


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Benchmark AgentENV against its peers. Run this on an idle machine."""


@main.command("step", help=step.__doc__)
@_add_runner_options
@click.option("--only", type=click.Choice(["isolated", "packed", "heavy"]))
@click.option("--pufferlib-python", help="The Python of a venv with pufferlib-core and psutil.")
@click.option("--envpool-python", help="The Python of a venv with envpool and psutil.")
def run_step_benchmark(
    only: str | None, pufferlib_python: str | None, envpool_python: str | None, **options: Any
) -> None:
    runner = BenchmarkRunner(**options)
    sections = {
        "isolated": step.compare_isolated_envs(runner, envpool_python),
        "packed": step.compare_packed_envs(runner, pufferlib_python),
        "heavy": step.compare_heavy_envs(runner, envpool_python),
    }
    _run_sections(sections, only)


@main.command("scale", help=scale.__doc__)
@_add_runner_options
def run_scale_benchmark(**options: Any) -> None:
    runner = BenchmarkRunner(**options)
    print_comparisons([*scale.compare_startup_and_memory(runner), *scale.compare_step_time(runner)])


@main.command("survey", help=survey.__doc__)
@_add_runner_options
@click.option("--only", type=click.Choice(["shapes", "one", "sb3", "commands"]))
def run_survey_benchmark(only: str | None, **options: Any) -> None:
    runner = BenchmarkRunner(**options)
    sections = {
        "shapes": chain(survey.compare_vector_apis(runner), survey.compare_with_copying(runner)),
        "one": survey.compare_single_env(runner),
        "sb3": survey.compare_sb3(runner),
        "commands": survey.compare_commands(runner),
    }
    _run_sections(sections, only)


@main.command("lifecycle", help=lifecycle.__doc__)
@_add_runner_options
def run_lifecycle_benchmark(**options: Any) -> None:
    lifecycle.print_durations(BenchmarkRunner(**options))


@main.command("recovery", help=recovery.__doc__)
@_add_runner_options
def run_recovery_benchmark(**options: Any) -> None:
    runner = BenchmarkRunner(**options)
    comparisons = [
        *recovery.compare_throughput(runner),
        *recovery.compare_recovery_cost(runner.backend),
        *recovery.compare_fork_time(runner.backend),
        *recovery.compare_with_frozen_guests(runner.backend),
    ]
    print_comparisons(comparisons)


@main.command("tasks", help=tasks.__doc__)
@_add_runner_options
@click.option(
    "--only",
    type=click.Choice([*_TASK_ENV_SECTIONS, *_TASK_SET_SECTIONS, "empty-shell", "sets"]),
    help=f"One section, or `sets` for {', '.join(_TASK_SET_SECTIONS)}.",
)
@click.option(
    "--root-tar",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An uncompressed root file system with bash. The sections of `sets` run only with it.",
)
@click.option(
    "--baseline-checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another checkout of the project, with which `empty-shell` compares.",
)
@click.option("--quick", "is_quick", is_flag=True, help="Use small sizes in `sets`.")
@click.option("--image", help="Also time resets with this image, and with one ten times its size.")
@click.option("--shells", "shell_count", default=2048)
@click.option("--swe-rex-python", help="The Python of a venv with swe-rex.")
def run_tasks_benchmark(
    only: str | None,
    image: str | None,
    shell_count: int,
    swe_rex_python: str | None,
    root_tar: Path | None,
    baseline_checkout: Path | None,
    is_quick: bool,
    **options: Any,
) -> None:
    runner = BenchmarkRunner(**options)
    sections = {
        "step": tasks.compare_shell_steps(runner, swe_rex_python),
        "reset": tasks.compare_shell_resets(runner, image),
        "api": tasks.compare_api_steps(runner),
        "miniwob": tasks.compare_miniwob_steps(runner),
        "memory": tasks.measure_shell_memory(runner, shell_count),
    }
    sizes = QUICK_SIZES if is_quick else Sizes()
    set_sections = {
        "layers": images.measure_store_size(runner, sizes, root_tar),
        "first-observation": images.compare_first_observation(runner, sizes, root_tar),
        "disk": disks.measure_memory_growth(runner, sizes),
        "fork": forks.compare_forks(runner, root_tar),
        "further-fork": forks.compare_further_copies(runner, sizes),
        "trivial-step": disks.compare_trivial_steps(runner, sizes),
        "kills": kills.count_exact_recoveries(runner, sizes),
        "concurrency": concurrency.run_concurrent_episodes(runner, sizes, root_tar),
    }
    if only == "sets":
        sections, only = set_sections, None
    elif root_tar or only:
        sections |= set_sections
    if baseline_checkout or only:
        sections["empty-shell"] = empty_shell.compare_with_checkout(runner, baseline_checkout)
    _run_sections(sections, only)


@main.command("trainers", help=trainers.__doc__)
@_add_runner_options
@click.option("--only", type=click.Choice(["sb3", "open_vec", "openenv", "ray", "messages"]))
def run_trainers_benchmark(only: str | None, **options: Any) -> None:
    runner = BenchmarkRunner(**options)
    sections = {
        "sb3": trainers.compare_sb3(runner),
        "open_vec": trainers.compare_open_vec(runner),
        "openenv": serving.compare_servers(runner),
        "ray": trainers.compare_ray(runner),
        "messages": trainers.compare_messaging(runner),
    }
    _run_sections(sections, only)


@main.command("operating", help=operating.__doc__)
@_add_runner_options
@click.option("--only", type=click.Choice(["overhead", "sizes"]))
def run_operating_benchmark(only: str | None, **options: Any) -> None:
    runner = BenchmarkRunner(**options)
    if only != "sizes":
        print_comparisons(list(operating.compare_monitoring_overhead(runner)))
    if only != "overhead":
        operating.print_resource_usage(runner)


@main.command("chaos", help=chaos.__doc__)
@click.option("--backend", type=_BACKENDS, default="sandbox")
@click.option("--env", "env_ids", multiple=True, default=chaos.ENV_IDS)
@click.option("--envs", "env_count", default=256, help="Total over all env ids.")
@click.option("--faults", "fault_count", default=10_000, help="Total over all env ids.")
@click.option(
    "--rate",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.02,
    help="The probability of a fault per request.",
)
@click.option(
    "--only",
    type=click.Choice(get_args(ChaosFaultName)),
    multiple=True,
    help="Inject only these kinds of fault.",
)
@click.option("--step-timeout", default=2.0)
@click.option("--start-timeout", default=120.0)
@click.option(
    "--times/--no-times",
    "should_time_recoveries",
    default=True,
    help="Also time individual recoveries.",
)
def run_chaos_benchmark(
    env_ids: list[str],
    env_count: int,
    fault_count: int,
    rate: float,
    only: list[str],
    should_time_recoveries: bool,
    **options: Any,
) -> None:
    options["memory_mb"] = 256
    chaos_config = {"rate": rate, "faults": list(only) or chaos.WEIGHTED_FAULTS, "delay": 0.01}
    has_passed = chaos.run(env_ids, env_count, fault_count, chaos_config, **options)
    if should_time_recoveries:
        for env_id in env_ids:
            if env_id not in (chaos.HIDDEN_STATE, chaos.MEMORY_PAGES):
                recovery.print_recovery_times(env_id, **options)
    sys.exit(not has_passed)


for module in (firecracker, learning, report, sandboxes, soak):
    main.add_command(module.run_benchmark)
main()

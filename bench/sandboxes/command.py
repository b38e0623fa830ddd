"""The sandbox API and the E2B server, with Podman's API socket as the peer.

Run it as root, in a venv with the `harnesses` dependency group. It exits with status 1 if a target
is missed.
"""

import sys
from pathlib import Path
from typing import Any

import anyio
import click

from bench.harness.runner import BenchmarkRunner, print_comparisons
from bench.sandboxes import leaks, memory, rates, transfers
from bench.sandboxes.workload import QUICK_SIZES, Sizes, Workload
from bench.task_sets.workload import open_workspace

_SECTIONS = {
    "create": rates.compare_api_creates,
    "e2b-create": rates.compare_e2b_creates,
    "e2b-exec": rates.compare_e2b_execs,
    "busy-exec": rates.compare_busy_execs,
    "idle-memory": memory.measure_idle_memory,
    "transfer": transfers.compare_transfers,
    "leaks": leaks.find_leaks,
}


@click.command("sandboxes", help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", default=1.5, help="The duration of each trial of a rate.")
@click.option("--only", type=click.Choice(list(_SECTIONS)), multiple=True)
@click.option(
    "--root-tar",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="An uncompressed root file system with bash.",
)
@click.option("--quick", "is_quick", is_flag=True, help="Use small sizes and one round.")
def run_benchmark(only: list[str], root_tar: Path, is_quick: bool, **options: Any) -> None:
    runner = BenchmarkRunner("sandbox", **options | ({"rounds": 1} if is_quick else {}))
    are_targets_met = True
    with open_workspace(root_tar) as workspace:
        workload = Workload(runner, QUICK_SIZES if is_quick else Sizes(), workspace)
        for name in only or _SECTIONS:
            comparisons = anyio.run(_SECTIONS[name], workload)
            print_comparisons(comparisons)
            sys.stdout.flush()
            are_targets_met &= all(comparison.is_met for comparison in comparisons)
    sys.exit(not are_targets_met)

"""Firecracker: the restore, step, snapshot and fork times, and the memory of each microVM."""

import os
import platform

import anyio
import click

from agentenv.backends.firecracker import release
from agentenv.doctor.kvm_tuning import check_kvm_tuning
from agentenv.errors import AgentEnvError
from bench.firecracker.operations import measure_operations
from bench.firecracker.restore import compare_restore_time
from bench.harness.runner import print_comparisons


def _print_host(memory_mb: int) -> None:
    version = release.format_version(release.check_version(release.find_firecracker()))
    print(
        f"Firecracker {version} {'without' if os.geteuid() else 'with'} the jailer, Linux "
        f"{platform.release()}, {os.process_cpu_count()} CPUs, memory_mb = {memory_mb}"
    )
    print(f"Host: {check_kvm_tuning().detail}", flush=True)


@click.command("firecracker", help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=15)
@click.option("--vms", "vm_count", type=click.IntRange(2), default=16)
@click.option("--steps", "step_count", type=click.IntRange(1), default=1000)
@click.option("--memory-mb", type=click.IntRange(1), default=1024, help="The size of each VM.")
@click.option(
    "--dirty-mb",
    type=click.IntRange(1),
    default=10,
    help="The memory that a guest writes before each snapshot and fork.",
)
@click.option("--start-timeout", default=120.0)
def run_benchmark(
    rounds: int, vm_count: int, step_count: int, memory_mb: int, dirty_mb: int, start_timeout: float
) -> None:
    options = {"backend": "firecracker", "memory_mb": memory_mb, "start_timeout": start_timeout}
    try:
        _print_host(memory_mb)
        measure_operations(vm_count, rounds, step_count, dirty_mb, options).print_summary()
        print_comparisons([anyio.run(compare_restore_time, rounds, options, backend="trio")])
    except AgentEnvError as error:
        raise click.ClickException(str(error)) from None

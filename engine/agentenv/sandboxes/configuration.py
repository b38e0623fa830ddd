"""The last steps of a create, which apply its options to a machine that has started."""

import pickle

from agentenv.errors import CapacityError
from agentenv.sandboxes import services
from agentenv.sandboxes.machine import Machine
from agentenv.sandboxes.options import SandboxOptions
from agentenv.sandboxes.planner import Planner
from agentenv.sandboxes.snapshot_state import SnapshotState


async def configure_machine(
    machine: Machine, planner: Planner, options: SandboxOptions, snapshot: SnapshotState | None
) -> None:
    """Apply what `options` changes in a spare or in `snapshot`, and start the first programs."""
    machine.is_spare = False
    if options.env != machine.options.env:
        machine.options = options
        machine.spec = planner.create_spec(options, machine.image)
        await machine.call("apply_spec", pickle.dumps(machine.spec))
    if snapshot and options.disk_mb < snapshot.options.disk_mb:
        used_bytes = await machine.call("measure_disk_usage")
        if not isinstance(used_bytes, int) or used_bytes >= machine.limits.disk_bytes:
            raise CapacityError(f"the snapshot's files do not fit in disk_mb = {options.disk_mb}.")
    if snapshot and options.cwd != snapshot.options.cwd:
        await machine.call("create_working_directory")
    if snapshot and options.network_policy and not snapshot.options.network_policy:
        await machine.call("configure_resolver")
    if options.compose:  # The main service's command includes its entrypoint.
        if not (snapshot and snapshot.has_processes):
            await services.start_services(machine)
    elif options.start_entrypoint:
        await machine.call("start_entrypoint")

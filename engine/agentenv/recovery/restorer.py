"""Starts guests: new ones, or ones restored from a checkpoint and a verified replay."""

import contextlib
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import anyio

from agentenv.backends.artifacts import ArtifactWriter
from agentenv.backends.base import Guest, Template
from agentenv.backends.channel import GuestException, GuestLost, get_fault
from agentenv.backends.gpu_hints import format_gpu_hint
from agentenv.errors import AgentEnvError, BackendError, EnvError, SaveError
from agentenv.faults import Fault
from agentenv.images.profiles import GuestProfile
from agentenv.recovery import log, task_checkpoints
from agentenv.recovery.log import Checkpoint, MemoryCheckpoint, ReplayPlan, RestorePoint
from agentenv.recovery.messages import LifecycleOperation
from agentenv.recovery.replies import parse_checkpoint_reply, sanitize_reason
from agentenv.scenario.model import Options
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import CONTROL_ID, ProtocolError, ReplyField
from agentenv_guest.runtime.definitions import MissingDefinitionError
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import RESUME_STATE

logger = logging.getLogger("agentenv")
GUEST_FAILURES = (GuestLost, GuestException, ProtocolError)
_PROGRESS_REPORTS_PER_TIMEOUT = 8  # Sent by a guest with several envs, in each `step_timeout`.
_MAX_ATTEMPTS_PER_REPLAY_PLAN = 5
MIN_EXTRACTED_BYTES_PER_SECOND = 2 << 20
_MIN_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5.0


@dataclass(frozen=True)
class GuestSpec:
    """The configuration of one guest, which is the same for each of its restarts."""

    name: str  # Used in messages and file names.
    template: Template
    pickled_factories: list[bytes]  # One per env.
    seed: int  # Seeds the global random generators, which env constructors may use.
    options: Options
    create_artifact_writer: Callable[[], ArtifactWriter]
    register_memory_checkpoint: Callable[[Template], MemoryCheckpoint]
    profile: GuestProfile
    connect: Callable[[Guest], None] = lambda guest: None  # Attaches the proxy and the output log.


class RestoredGuest(NamedTuple):
    guest: Guest
    lost_slots: list[int]  # The envs whose state was not restored.
    has_files: bool  # Whether its files were restored too. A serialized state contains none.


def get_backoff_seconds(failure_count: int) -> float:
    """Return the delay before the next attempt: none for the first retry, then exponential."""
    if failure_count < 2:
        return 0.0
    return min(_MIN_BACKOFF_SECONDS * 2.0 ** (failure_count - 2), _MAX_BACKOFF_SECONDS)


def _create_missing_definition_error(error: GuestException) -> SaveError:
    return SaveError(
        "the save holds a function as bytecode that cannot be used, and the env's current code "
        f"has no unique function with its name and parameters ({error.summary}). Pass the env "
        "and the config that define it, as in load_vec(path, env=factory, config=config)."
    )


def create_construction_error(
    name: str, error: Exception, exit_fault: Fault | None = None, output: str = ""
) -> AgentEnvError:
    """Return the public error for a failure to construct envs.

    Args:
        name: The name of the guest or group.
        error: The exception that the build request raised.
        exit_fault: How the guest terminated. It is used if `error` has no fault.
        output: The last lines of the guest's output.
    """
    if isinstance(error, GuestException):
        if error.type_name == MissingDefinitionError.__name__:
            return _create_missing_definition_error(error)
        return EnvError(
            f"{name} could not be constructed: {error.summary}{error}", fault=error.fault
        )
    fault = get_fault(error) or exit_fault or Fault.from_exit_code(None)
    reason = fault.message.rstrip(".")
    return EnvError(f"{name} could not be constructed: its guest {reason}.{output}", fault=fault)


class GuestRestorer:
    """Creates, checkpoints, restores and stops the successive guests of one `GuestSpec`."""

    def __init__(self, spec: GuestSpec) -> None:
        self.space_descriptions: list[Any] = []  # The envs' spaces, as the first guest reported.
        # Set by `FaultInjector` to inject a fault into the next replay.
        self.replay_fault_injector: Callable[[bytes], bytes] | None = None
        self.load_error: SaveError | None = None  # Set if saved code had no replacement.
        self._spec = spec
        self._timeout = max(spec.options.step_timeout, spec.options.start_timeout)

    async def stop_guest(
        self, guest: Guest, artifact_writer: ArtifactWriter | None = None
    ) -> Fault:
        """Stop `guest`, and return how it terminated. Shielded from cancellation.

        Its files are copied to `artifact_writer`, or discarded if that is None.
        """
        with anyio.CancelScope(shield=True):
            try:
                return await guest.stop(artifact_writer)
            except OSError as error:
                logger.error("%s: its files were not copied: %s", self._spec.name, error)
        return Fault.from_exit_code(None)

    async def _clone_guest(self, template: Template) -> Guest:
        try:
            guest = await template.clone(self._spec.name)
        except (*GUEST_FAILURES, OSError) as error:
            raise BackendError(f"{self._spec.name}: its guest did not start: {error}") from error
        self._spec.connect(guest)
        return guest

    async def _build_envs(self, guest: Guest, state: bytes, file_bytes: int = 0) -> None:
        """Construct the envs in `guest`, and load the serialized `state` unless it is empty."""
        spec, options = self._spec, self._spec.options
        progress_interval = options.step_timeout / _PROGRESS_REPORTS_PER_TIMEOUT
        journal_bytes = options.journal_mb << 20
        descriptions = await guest.channel.request(
            ["build", progress_interval, spec.template.checkpoint_interval, journal_bytes],
            pickle.dumps((spec.pickled_factories, spec.seed, state)),
            options.start_timeout + file_bytes / MIN_EXTRACTED_BYTES_PER_SECOND,
            max_renewals=2 * len(spec.pickled_factories),
        )
        self.space_descriptions = self.space_descriptions or descriptions

    async def create_guest(self) -> Guest:
        """Start a guest with newly constructed envs.

        Raises:
            AgentEnvError: The guest did not start, or its envs could not be constructed.
        """
        try:
            guest = await self._clone_guest(self._spec.template)
        except BackendError as error:  # No env code has run yet, so the fault may be transient.
            logger.warning("%s", error)
            guest = await self._clone_guest(self._spec.template)
        try:
            await self._build_envs(guest, b"")
        except BaseException as error:
            exit_fault = await self.stop_guest(guest, self._spec.create_artifact_writer())
            if not isinstance(error, GUEST_FAILURES):
                raise
            output = guest.output.format_last_lines()
            if not self._spec.options.gpus:  # A native simulator may abort instead of raising.
                output += format_gpu_hint(output)
            raise create_construction_error(self._spec.name, error, exit_fault, output) from None
        return guest

    async def restore_guest(
        self, restore_point: RestorePoint, dropped_slots: list[int], volume: Template | None = None
    ) -> RestoredGuest | None:
        """Start a guest from `restore_point`, replay its journal and compare digests.

        The envs in `dropped_slots` count as lost, whatever their digests. If `volume`, from
        `Guest.keep_volume`, has a valid resume record, that is used instead.

        Returns:
            The guest, or None if every env is lost or no replay plan could be completed.
        """
        prefer_newest = self._spec.profile.prefers_newest_checkpoint
        plans = log.iter_replay_plans(restore_point.segments, prefer_newest)
        if volume:
            volume.state = RESUME_STATE
            plans = chain([ReplayPlan(volume, b"", 0, is_complete=False)], plans)
        for plan in plans:
            for failure_count in range(_MAX_ATTEMPTS_PER_REPLAY_PLAN):
                if backoff_seconds := get_backoff_seconds(failure_count):
                    await anyio.sleep(backoff_seconds)
                try:
                    restored = await self._run_replay_plan(
                        plan, restore_point.digests, dropped_slots
                    )
                    if restored or plan.is_complete:
                        return restored
                    break
                except (*GUEST_FAILURES, AgentEnvError) as error:
                    # It is normal for a resume record to be invalid.
                    logger.log(
                        logging.DEBUG if plan.source is volume else logging.INFO,
                        "%s: a replay failed: %s",
                        self._spec.name,
                        str(error) or "the guest died",
                    )
                    # Retry only if the failure may be transient, as when the guest was killed.
                    if not (isinstance(error, GuestLost) or isinstance(plan.source, bytes)):
                        break
                    if isinstance(error, GuestException):
                        if error.type_name == MissingDefinitionError.__name__:
                            self.load_error = _create_missing_definition_error(error)
                        break
        return None

    async def _run_replay_plan(
        self, plan: ReplayPlan, expected_digests: list[int | None], dropped_slots: list[int]
    ) -> RestoredGuest | None:
        source = plan.source
        template = self._spec.template if isinstance(source, bytes) else source
        guest = await self._clone_guest(template)
        try:
            if plan.files:
                await task_checkpoints.send_files(guest.channel, plan.files, self._timeout)
            if (state := source if isinstance(source, bytes) else source.state) is not None:
                await self._build_envs(guest, state, plan.files.size if plan.files else 0)
            actual_digests = await self._replay_frames(guest, plan)
            digest_pairs = zip(expected_digests, actual_digests, strict=True)
            diverged_slots = [
                slot
                for slot, (expected, actual) in enumerate(digest_pairs)
                if expected not in (None, actual)
            ]
            lost_slots = sorted({*dropped_slots, *diverged_slots})
            if len(lost_slots) < len(expected_digests):
                if lost_slots:
                    await guest.channel.request(["drop", lost_slots], b"", self._timeout)
                is_deserialized = isinstance(source, bytes) and bool(source)
                has_files = not lost_slots and not is_deserialized
                return RestoredGuest(guest, lost_slots, has_files)
        except BaseException:
            await self.stop_guest(guest)
            raise
        await self.stop_guest(guest)
        return None

    async def _replay_frames(self, guest: Guest, plan: ReplayPlan) -> list[Any]:
        """Replay `plan.frames` in `guest`, and return the digest of each env."""
        frame = frames.pack_frame(CONTROL_ID, frames.pack_message(["replay"]), plan.frames)
        inject_fault, self.replay_fault_injector = self.replay_fault_injector, None
        await guest.channel.write(inject_fault(frame) if inject_fault else frame, self._timeout)
        env_count = len(self._spec.pickled_factories)
        max_renewals = plan.request_count * (env_count + 1)
        timeout = self._timeout
        if self._spec.profile.runs_containers:
            timeout += log.get_extra_step_seconds(plan.frames)
        match await guest.channel.receive_fields(timeout, max_renewals=max_renewals):
            case [[0, ReplyField.VALUE, list(digests)]] if len(digests) == env_count:
                return digests
        raise ProtocolError(f"a replay reply that does not contain {env_count} digests")

    async def create_task_snapshot(
        self, guest: Guest, operation: LifecycleOperation
    ) -> tuple[Checkpoint, str]:
        """Like `create_checkpoint`, for a task guest's snapshot, fork or save.

        Raises:
            EnvError: The host cannot store the guest's files.
        """
        may_copy_guest = operation.include_processes or guest.checkpoints_omit_processes
        if may_copy_guest and not operation.is_portable:
            with contextlib.suppress(CheckpointError):
                template = await guest.create_checkpoint()
                return Checkpoint(
                    memory_checkpoint=self._spec.register_memory_checkpoint(template)
                ), ""
        disk_bytes = self._spec.options.disk_mb << 20
        return await task_checkpoints.export_checkpoint(
            guest.channel, operation.include_processes, disk_bytes, self._timeout
        )

    async def create_checkpoint(self, guest: Guest) -> tuple[Checkpoint, str]:
        """Serialize the envs' state and create a memory checkpoint of `guest`.

        Returns:
            The checkpoint and, if either part is missing from it, the reason.
        """
        await guest.channel.send(["checkpoint"], b"", self._timeout)
        reply = await guest.channel.receive_reply(
            self._timeout, max_renewals=len(self._spec.pickled_factories)
        )
        checkpoint, missing_state_reason = parse_checkpoint_reply(*reply)
        start_time = anyio.current_time() - checkpoint.duration_seconds
        try:
            template = await guest.create_checkpoint()
        except CheckpointError as error:
            detail = sanitize_reason(str(error))
            reason = f"its guest cannot be copied, as it has {detail}"
            if missing_state_reason:
                reason += f"; its state cannot be serialized either: {missing_state_reason}"
            return checkpoint, reason
        checkpoint = replace(
            checkpoint,
            memory_checkpoint=self._spec.register_memory_checkpoint(template),
            duration_seconds=anyio.current_time() - start_time,
        )
        return checkpoint, missing_state_reason

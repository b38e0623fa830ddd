"""Converts vector envs to the records of a save, and back. docs/architecture.md has the format.

A save has a header record, followed by one record for each guest. The keys of the records are part
of the file format, so some of them differ from the names in the code.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.errors import SaveError, UsageError
from agentenv.images import store
from agentenv.images.assets import GuestAssets
from agentenv.images.profiles import GYMNASIUM_PROFILE, TASK_PROFILE
from agentenv.recovery import log
from agentenv.recovery.file_archive import FileArchive
from agentenv.recovery.log import Checkpoint, LogSegment, LogSegments, RestorePoint
from agentenv.recovery.messages import LifecycleOperation
from agentenv.recovery.replies import parse_checkpoint_reply
from agentenv.scenario.model import Options, merge_options, validate_model
from agentenv.scheduler.connection import ConnectionState, GuestConnection, RequestBatch
from agentenv.scheduler.manager import GuestHandle
from agentenv.scheduler.plan import EnvGroup, plan_unbuilt_groups
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.vector import save_file, save_migration, snapshots
from agentenv.vector.controller import Operation, VectorController
from agentenv_guest.protocol import frames, values
from agentenv_guest.protocol.frames import ProtocolError, RawBytes

logger = logging.getLogger("agentenv")

# The saved states depend on these options, so `load_vec` cannot override them.
_FIXED_OPTIONS = {"config", "envs_per_sandbox", "autoreset_mode", "seed", "image", "mounts"}
_FIXED_TASK_OPTIONS = {
    "env_vars",
    "memory_mb",
    "disk_mb",
    "max_processes",
    "network",
    "allowed_domains",
    "gpus",
    "gpus_per_sandbox",
}


class LoadedSave(NamedTuple):
    groups: list[EnvGroup]
    saved_guests: list[tuple[int, RestorePoint]]  # Each guest's seed and restore point.
    env_entries: list[dict[str, Any]]
    unread_env_ids: list[int]  # The envs with a result that `recv` has not returned.
    extra: Any

    def restore_host_state(self, controllers: Sequence[VectorController]) -> None:
        """Restore each env's entry. This must precede the first poll of the multiplexer."""
        first_id = 0  # A save numbers its envs consecutively across all controllers.
        for controller in controllers:
            for env_id in controller.all_env_ids:
                controller.restore_entry(env_id, self.env_entries[first_id + env_id])
            unread_ids = (saved_id - first_id for saved_id in self.unread_env_ids)
            controller.restore_unread(
                [env_id for env_id in unread_ids if env_id in controller.all_env_ids]
            )
            first_id += controller.env_count


def _build_group_record(guest_handles: list[GuestHandle]) -> dict[str, Any]:
    group = guest_handles[0].group
    factories = [
        factory for handle in guest_handles for factory in handle.supervisor.spec.pickled_factories
    ]
    options = group.options.model_dump(
        mode="json", include=Options.model_fields.keys() - {"config", "image"}
    )
    return {
        "id": group.id,
        "count": len(factories),
        "options": options | {"envs_per_sandbox": len(guest_handles[0].env_indices)},
        "recipes": factories if len(set(factories)) > 1 else factories[:1],
        "code": group.code,
        "module_settings": group.module_settings,
        "source_folders": list(group.source_directories),
        "equipment": [
            group.assets.mounts,
            group.assets.image_ids,
            group.assets.needs_host_programs,
            group.task_count,
            group.assets.multi_user_tasks,
        ],
        "task_catalog": group.task_catalog and group.task_catalog.to_record(),
    }


def _get_serializable_segments(guest_handle: GuestHandle) -> LogSegments:
    return log.drop_memory_checkpoints(guest_handle.connection.recovery_log.get_segments())


def _needs_new_checkpoint(guest_handle: GuestHandle) -> bool:
    """Return whether a save should serialize the guest's current state.

    That preserves what a replay would not repeat, such as values from the clock.
    """
    if not any(log.iter_replay_plans(_get_serializable_segments(guest_handle))):
        return True
    is_paused = guest_handle.connection.state is ConnectionState.PAUSED
    return guest_handle.group.profile.runs_containers or not is_paused


def _request_checkpoints(
    controller: VectorController, guest_handles: list[GuestHandle]
) -> Operation[dict[GuestConnection, tuple[Checkpoint, str]]]:
    """Return a new checkpoint of each guest and, if it has no state, the reason.

    A guest that fails during the request is omitted from the result.
    """
    checkpoints: dict[GuestConnection, tuple[Checkpoint, str]] = {}

    def store_checkpoint(
        connection: GuestConnection, env_ids: Sequence[int], message: bytes, raw: RawBytes
    ) -> None:
        checkpoints[connection] = parse_checkpoint_reply(message, raw)

    for handle in guest_handles:
        connection = handle.connection
        batch = RequestBatch(partial(store_checkpoint, connection), lambda env_ids, fault: None)
        frame = frames.pack_frame(batch.id, frames.CHECKPOINT_REQUEST)
        controller.multiplexer.submit(batch, [(connection, connection.env_ids, frame)])
    yield lambda: all(handle.connection.is_idle() for handle in guest_handles)
    return checkpoints


def _encode_segment(segment: LogSegment) -> list[Any]:
    checkpoint, journal, request_count = segment
    state = checkpoint.state and checkpoint.state[:]
    return [state, checkpoint.checksum, checkpoint.is_complete, journal, request_count]


def _capture_guests(
    controller: VectorController, guest_handles: list[GuestHandle]
) -> Operation[dict[GuestConnection, tuple[LogSegments, str]]]:
    """Return each guest's segments to save and, if it has no current state, the reason."""
    stale_handles = list(filter(_needs_new_checkpoint, guest_handles))
    operation = LifecycleOperation(is_snapshot=True, is_portable=True)
    requests = [
        (handle, operation)
        for handle in stale_handles
        if handle.group.profile.runs_containers and not handle.connection.failure
    ]
    restore_points = yield from snapshots.run_lifecycle_operations(controller, requests)
    captures = {
        handle.connection: (log.drop_memory_checkpoints(point.segments), point.replay_reason)
        for (handle, _), point in zip(requests, restore_points, strict=True)
    }
    if reasons := [reason for segments, reason in captures.values() if segments and reason]:
        logger.warning(
            "%d task envs are saved as a replay, and load as a declared fault if it differs: %s",
            len(reasons),
            reasons[0],
        )
    other_handles = [handle for handle in stale_handles if handle.connection not in captures]
    checkpoints = yield from _request_checkpoints(controller, other_handles)
    for handle in guest_handles:
        if handle.connection not in captures:
            checkpoint, reason = checkpoints.get(handle.connection, (Checkpoint(), "it crashed"))
            segments = log.append_checkpoint(_get_serializable_segments(handle), checkpoint)
            captures[handle.connection] = segments, reason
    return captures


def _iter_guest_records(
    controller: VectorController, guest_handle: GuestHandle, segments: LogSegments, reason: str
) -> Iterator[Any]:
    """Yield the guest's record, and then the archive of each segment that has one."""
    name = guest_handle.supervisor.spec.name
    if not any(log.iter_replay_plans(segments)):
        logger.warning(
            "%s is saved without its state, so it will load as a declared fault. Its journal "
            "exceeded journal_mb or it used the network, and it cannot be serialized: %s.%s",
            name,
            reason,
            " Implement get_state and set_state." * guest_handle.group.profile.runs_user_code,
        )
    yield {
        "seed": guest_handle.supervisor.spec.seed,
        "past": [_encode_segment(segment) for segment in segments],
        "archives": [index for index, segment in enumerate(segments) if segment.checkpoint.files],
        "digests": guest_handle.connection.get_digests(),
        "envs": [controller.export_entry(env_id) for env_id in guest_handle.connection.env_ids],
    }
    yield from (segment.checkpoint.files for segment in segments if segment.checkpoint.files)


def _split_into_groups(controllers: Sequence[VectorController]) -> list[list[GuestHandle]]:
    """Split the guests into lists that can each be loaded as one group.

    Only a group's last guest may have fewer than `envs_per_guest` envs. A fork repeats such a
    guest, so each occurrence ends a list.
    """
    handle_lists: list[list[GuestHandle]] = []
    for controller in controllers:
        for handle in controller.guest_handles:
            previous = handle_lists[-1][-1] if handle_lists else None
            if (
                previous is not None
                and previous.group is handle.group
                and len(previous.env_indices) == handle.group.envs_per_guest
            ):
                handle_lists[-1].append(handle)
            else:
                handle_lists.append([handle])
    return handle_lists


def _iter_records(
    controllers: Sequence[VectorController],
    captures: dict[GuestConnection, tuple[LogSegments, str]],
    extra: Any,
) -> Iterator[Any]:
    unread_ids, first_id = [], 0
    for controller in controllers:
        unread_ids += [first_id + env_id for env_id in controller.list_unread_env_ids()]
        first_id += controller.env_count
    yield {
        "python": save_migration.describe_python(),
        "groups": [*map(_build_group_record, _split_into_groups(controllers))],
        "template_seed": controllers[0].manager.template_seed,
        "unread": unread_ids,
        "extra": extra,
    }
    for controller in controllers:
        for handle in controller.guest_handles:
            yield from _iter_guest_records(controller, handle, *captures[handle.connection])


def _list_image_ids(controllers: Sequence[VectorController]) -> list[str]:
    image_ids: set[str] = set()
    for handles in _split_into_groups(controllers):
        group = handles[0].group
        image_ids.update(group.assets.image_ids)
        image_ids.update(group.task_catalog.list_image_ids() if group.task_catalog else ())
    return sorted(image_ids)


def write_save(
    controllers: Sequence[VectorController], path: str | os.PathLike[str], extra: Any
) -> Operation[None]:
    """Save the envs of `controllers`, which must share a multiplexer, to `path`."""
    try:
        # A value that does not decode would break the load.
        values.decode(values.encode_plain(extra))
    except (TypeError, ValueError, ProtocolError) as error:
        raise UsageError(f"extra must be plain data or arrays: {error}") from None
    for controller in controllers:
        controller.check_can_save()
    yield lambda: all(controller.is_idle() for controller in controllers)
    handles = [handle for controller in controllers for handle in controller.guest_handles]
    captures = yield from _capture_guests(controllers[0], handles)
    records = _iter_records(controllers, captures, extra)
    save_file.write_records(Path(path).expanduser(), records)
    if image_ids := _list_image_ids(controllers):
        store.pin_for_save(Path(path).expanduser(), image_ids)


def _parse_group_record(record: dict[str, Any], overrides: dict[str, Any]) -> EnvGroup:
    options = validate_model(Options, merge_options(record["options"], overrides))
    options.check_gpu_options()
    directories = tuple(record["source_folders"])
    group = EnvGroup(
        record["id"], record["count"], options, record["recipes"], record["code"], directories
    )
    group = replace(group, module_settings=record.get("module_settings", b""))
    if "equipment" in record:
        mounts, image_ids, needs_host_programs, task_count, multi_user_tasks = record["equipment"]
        assets = GuestAssets(
            tuple(map(tuple, mounts)),
            tuple(image_ids),
            needs_host_programs,
            TASK_PROFILE if task_count else GYMNASIUM_PROFILE,
            tuple(multi_user_tasks),
        )
        group = replace(group, assets=assets, task_count=task_count)
    if catalog_record := record.get("task_catalog"):
        catalog = TaskCatalog.from_record(catalog_record)
        if "step_timeout" in overrides:
            catalog.command_timeout = None
        # A cluster cannot serve a catalog, but does not need to if the spec has the only task.
        if options.cluster is None or group.task_count > 1 or catalog.resolved_tasks:
            group = replace(group, task_catalog=catalog)
    if group.profile.runs_containers and (keys := _FIXED_TASK_OPTIONS.intersection(overrides)):
        raise UsageError(f"{min(keys)} is part of a task env's save, and cannot be changed")
    return group


def _parse_guest_records(
    groups: Sequence[EnvGroup],
    records: list[Any],
    must_migrate: bool,
    is_release_1: bool,
) -> tuple[list[tuple[int, RestorePoint]], list[dict[str, Any]]]:
    """Return each guest's seed and restore point, and each env's entry."""
    env_sources = (
        (group, group.get_pickled_factory(index))
        for group in groups
        for index in range(group.count)
    )
    saved_guests, env_entries = [], []
    archives = (record for record in records if isinstance(record, FileArchive))
    for record in (record for record in records if not isinstance(record, FileArchive)):
        entries = record["envs"]
        sources = list(islice(env_sources, len(entries)))
        segments = [LogSegment(Checkpoint(*fields[:3]), *fields[3:]) for fields in record["past"]]
        for index, archive in zip(record.get("archives", ()), archives, strict=False):
            checkpoint = replace(segments[index].checkpoint, files=archive)
            segments[index] = segments[index]._replace(checkpoint=checkpoint)
        if is_release_1:
            segments = save_migration.migrate_release_1_log(segments)
        if must_migrate and sources[0][0].profile.runs_user_code:
            factories = [factory for _, factory in sources]
            segments = [save_migration.migrate_segment(segment, factories) for segment in segments]
            entries = map(save_migration.migrate_env_entry, entries, factories, strict=True)
        saved_guests.append((record["seed"], RestorePoint(tuple(segments), record["digests"])))
        env_entries += entries
    return saved_guests, env_entries


def load_save(
    path: str | os.PathLike[str], overrides: dict[str, Any], env: Any = None
) -> LoadedSave:
    """Read the save at `path`, and apply the options in `overrides`. No guest is started.

    `env`, with any `config` in `overrides`, replaces the saved factories.
    """
    overrides = dict(overrides)
    replacement_groups = []
    if env is not None:
        keywords: dict[str, Any] = {
            key: overrides.pop(key) for key in ("config", "id") if key in overrides
        }
        replacement_groups = plan_unbuilt_groups(env, None, keywords)
    if fixed_keys := _FIXED_OPTIONS.intersection(overrides):
        raise UsageError(f"{min(fixed_keys)} is part of a save, and cannot be changed")
    header, *guest_records = save_file.read_records(Path(path).expanduser())
    try:
        groups = [_parse_group_record(record, overrides) for record in header["groups"]]
        groups = [replace(group, template_seed=header.get("template_seed")) for group in groups]
        must_migrate = bool(replacement_groups) or not save_migration.is_same_python(header)
        if replacement_groups:
            groups = save_migration.replace_factories(groups, replacement_groups)
        elif must_migrate:
            save_migration.check_no_bytecode_in_factories(path, header, groups)
        saved_guests, env_entries = _parse_guest_records(
            groups, guest_records, must_migrate, is_release_1="python" not in header
        )
        return LoadedSave(groups, saved_guests, env_entries, header["unread"], header["extra"])
    except (KeyError, TypeError) as error:
        raise SaveError(f"{path} is malformed: {error!r}") from None

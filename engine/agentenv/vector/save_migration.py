"""Adapts the records of a save to this Python version, and to factories passed to `load_vec`.

A save stores functions and classes that have no importable name as bytecode, which only the Python
version that wrote it can run. This module wraps each pickle that contains bytecode, so that the
guest replaces the bytecode with current code: see `agentenv_guest.runtime.saved_pickles`.
"""

import importlib.util
import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentenv.errors import SaveError, UsageError
from agentenv.recovery.log import Checkpoint, LogSegment
from agentenv.scheduler.plan import EnvGroup
from agentenv_guest.protocol import frames
from agentenv_guest.runtime import saved_pickles

_MIN_VERIFYING_REQUESTS = 8


def describe_python() -> dict[str, Any]:
    """Return the `python` entry of a save's header record."""
    return {"version": platform.python_version(), "bytecode": importlib.util.MAGIC_NUMBER}


def is_same_python(header: dict[str, Any]) -> bool:
    """Return whether this interpreter can run the save's bytecode.

    Format version 1 does not record the Python version, so its bytecode is never run.
    """
    return bool(header.get("python", {}).get("bytecode") == importlib.util.MAGIC_NUMBER)


def check_no_bytecode_in_factories(
    path: Any, header: dict[str, Any], groups: Sequence[EnvGroup]
) -> None:
    pickled_factories = (
        pickled_factory
        for group in groups
        if group.profile.runs_user_code
        for pickled_factory in group.pickled_factories
    )
    if any(map(saved_pickles.has_bytecode, pickled_factories)):
        if "python" in header:
            saved_python = f"Python {header['python']['version']}"
        else:
            saved_python = "an unknown Python version"
        raise SaveError(
            f"{path} contains the env's factory as bytecode from {saved_python}, which Python "
            f"{platform.python_version()} cannot run. Pass the factory again, as in "
            "load_vec(path, env=factory), and the saved state is restored into it."
        )


def replace_factories(
    groups: Sequence[EnvGroup], replacement_groups: Sequence[EnvGroup]
) -> list[EnvGroup]:
    """Return `groups` with the factories of `replacement_groups`, which repeat as in a fork."""
    if not all(group.profile.runs_user_code for group in (*groups, *replacement_groups)):
        raise UsageError(
            "env applies only to saves of Gymnasium envs: a task env's save contains no code"
        )
    replacements = [
        (group, group.get_pickled_factory(index))
        for group in replacement_groups
        for index in range(group.count)
    ]
    env_count = sum(group.count for group in groups)
    if env_count % len(replacements):
        raise UsageError(
            f"env has {len(replacements)} factories, but the save has {env_count} envs"
        )
    new_directories = [
        directory for group in replacement_groups for directory in group.source_directories
    ]
    new_groups, first_env_id = [], 0
    for group in groups:
        factories = []
        for index in range(group.count):
            replacement_group, factory = replacements[(first_env_id + index) % len(replacements)]
            if not replacement_group.options.config:  # The saved config then still applies.
                factory = saved_pickles.wrap_factory(group.get_pickled_factory(index), factory)
            factories.append(factory)
        directories = tuple(dict.fromkeys((*new_directories, *group.source_directories)))
        new_groups.append(
            replace(group, pickled_factories=factories, source_directories=directories)
        )
        first_env_id += group.count
    return new_groups


def migrate_release_1_log(segments: list[LogSegment]) -> list[LogSegment]:
    """Adapt a recovery log from release 0.1.0, whose digests do not cover infos.

    That release also stored pickles that may be incomplete. As it did, use one only if there is no
    complete state, and then the oldest, provided that enough requests follow to verify it.
    """
    if not segments:
        return segments
    disable_frame, enable_frame = (
        frames.pack_frame(0, frames.pack_message(["verify_infos", is_enabled]))
        for is_enabled in (False, True)
    )
    indices = [index for index, item in enumerate(segments) if item.checkpoint.has_intact_state()]
    usable_indices = [index for index in indices if segments[index].checkpoint.is_complete] or [
        index
        for index in indices[:1]
        if sum(segment.request_count for segment in segments[index:]) >= _MIN_VERIFYING_REQUESTS
    ]
    return [
        LogSegment(
            checkpoint if index in usable_indices else Checkpoint(),
            disable_frame + journal + enable_frame,
            request_count + 2,
        )
        for index, (checkpoint, journal, request_count) in enumerate(segments)
    ]


def migrate_segment(segment: LogSegment, pickled_factories: list[bytes]) -> LogSegment:
    """Wrap the bytecode in `segment`. `pickled_factories` has one for each env of the guest."""
    checkpoint, journal, request_count = segment
    if checkpoint.has_intact_state():
        state = checkpoint.state[:]  # type: ignore[index]
        if saved_pickles.has_bytecode(state):
            wrapped_state = saved_pickles.wrap_checkpoint(state, pickled_factories)
            checkpoint = Checkpoint.from_state(wrapped_state, checkpoint.is_complete)
    if saved_pickles.has_bytecode(journal):
        parsed_frames = frames.FrameReader().feed(journal)
        journal = b"".join(_migrate_frame(*frame, pickled_factories) for frame in parsed_frames)
    return LogSegment(checkpoint, journal, request_count)


def _migrate_frame(
    request_id: int, message: bytes, raw: frames.RawBytes, pickled_factories: list[bytes]
) -> bytes:
    if saved_pickles.has_bytecode(payload := bytes(raw)):
        slots = frames.unpack_message(message)[1] or [0]
        payload = saved_pickles.wrap_request(payload, pickled_factories[slots[0]])
    return frames.pack_frame(request_id, message, payload)


def migrate_env_entry(entry: dict[str, Any], pickled_factory: bytes) -> dict[str, Any]:
    """Wrap the values from `set_attr`, which are applied to each new instance of the env."""
    attributes = dict(entry["attributes"])
    for name, data in entry["attributes"].items():
        if saved_pickles.has_bytecode(data):
            attributes[name] = saved_pickles.wrap_value(data, pickled_factory)
    return entry | {"attributes": attributes}

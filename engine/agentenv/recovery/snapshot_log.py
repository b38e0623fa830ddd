"""Decides what a new checkpoint adds to a guest's recovery log, and to its snapshot."""

from agentenv.recovery import log
from agentenv.recovery.log import Checkpoint, LogSegments, RestorePoint
from agentenv.recovery.messages import LifecycleOperation

REPLAY_MISMATCH_MESSAGE = "a replay of its calls did not give the same results"


def describe_mismatch(restore_point: RestorePoint) -> str:
    reason = restore_point.replay_reason
    return f"{REPLAY_MISMATCH_MESSAGE}, and {reason}" if reason else REPLAY_MISMATCH_MESSAGE


def extend_log(
    segments: LogSegments, checkpoint: Checkpoint, operation: LifecycleOperation, is_task: bool
) -> tuple[LogSegments, LogSegments]:
    """Return the guest's own segments and the snapshot's, after `operation` took `checkpoint`."""
    # A task guest's older segments would restore the processes that this checkpoint leaves out.
    is_self_contained = (is_task and operation.is_snapshot) and (
        checkpoint.state is not None or not operation.include_processes
    )
    extended_segments = log.append_checkpoint(() if is_self_contained else segments, checkpoint)
    # After a freeze, a replay from an earlier checkpoint gives another upper layer.
    has_frozen_files = checkpoint.memory_checkpoint and checkpoint.memory_checkpoint.template.state
    if operation.is_snapshot and not has_frozen_files:
        return segments, extended_segments
    return extended_segments, extended_segments


def explain_missing_plan(segments: LogSegments, operation: LifecycleOperation, reason: str) -> str:
    """Return why `segments` cannot be restored, or "". `reason` is why they have no checkpoint."""
    if operation.is_portable or any(log.iter_replay_plans(segments)):  # A save stores what exists.
        return ""
    if not operation.include_processes:
        return reason
    return (
        "its calls cannot be replayed, because they used the network or exceeded journal_mb, "
        f"and {reason}"
    )

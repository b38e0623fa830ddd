"""Decides when a checkpoint is due, from the cost of replaying the requests since the last one.

Each checkpoint sets a budget of env time and journal bytes. Every replayable request reduces it,
and the guest notifies the host when it is exhausted.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import Reply, make_value_reply

# The ratio of env time to checkpoint time, so checkpoints take 2% of the total.
WORK_PER_CHECKPOINT = 50
# One request that waited for a CPU, or had cold caches, overestimates the replay cost. So the time
# budget may be exceeded by _MAX_OVERRUN_SECONDS until _MIN_REQUEST_COUNT requests are recorded.
_MIN_REQUEST_COUNT = 256
_MAX_OVERRUN_SECONDS = 0.5
_MAX_DEFERRALS = 16
_INITIAL_BUDGET_SECONDS = 0.02
_MIN_BUDGET_SECONDS = 0.005


class SerializedState(NamedTuple):
    data: bytes
    is_complete: bool = True  # If False, a load verifies the state, and may reject it.
    has_user_code: bool = False


DumpState = Callable[[], SerializedState]


class CheckpointDeferred(Exception):
    """The complete state is not available at this step, but will be after a few more."""


class CheckpointScheduler:
    # In a run of identical step requests, one in seven is timed and has a weight of seven.
    timing_weights: tuple[int, ...] = (0, 0, 0, 0, 0, 0, 7)

    def __init__(self) -> None:
        self.configure(math.inf, 0)

    def configure(self, memory_checkpoint_interval: float, journal_bytes: int) -> None:
        """Set the limits and reset the budget. If `journal_bytes` is 0, no checkpoint is due."""
        self._memory_checkpoint_interval = memory_checkpoint_interval
        self._journal_bytes = journal_bytes
        self._reset_budget(_INITIAL_BUDGET_SECONDS, needs_memory_checkpoint=False)

    def _reset_budget(self, seconds: float, needs_memory_checkpoint: bool) -> None:
        self._deferral_count = self._request_count = 0
        self._remaining_seconds = seconds if self._journal_bytes else math.inf
        self._remaining_bytes = self._journal_bytes // 4 or math.inf
        self._due_frame = frames.pack_frame(
            frames.CHECKPOINT_DUE_ID, frames.pack_message(needs_memory_checkpoint)
        )

    def record_request(self, seconds: float, raw_bytes: int, request_count: int = 1) -> bytes:
        """Record `request_count` replayable requests of `seconds` and `raw_bytes` each.

        Return the frame to send before the reply if a checkpoint is due, and otherwise b"".
        """
        self._remaining_seconds -= request_count * seconds
        self._remaining_bytes -= request_count * (frames.JOURNAL_ENTRY_BYTES + raw_bytes)
        self._request_count += request_count
        overrun_seconds = _MAX_OVERRUN_SECONDS if self._request_count < _MIN_REQUEST_COUNT else 0.0
        return (
            self._due_frame
            if self._remaining_seconds < -overrun_seconds or self._remaining_bytes < 0
            else b""
        )

    def take_checkpoint(self, dump_state: DumpState) -> Reply:
        """Reply with `[is complete, failure reason, CPU seconds]`, and the state as raw part."""
        start_time = time.thread_time()
        state, failure_reason = SerializedState(b"", is_complete=False), ""
        try:
            state = dump_state()
        except CheckpointDeferred:
            failure_reason = "the state is incomplete at this step"
            self._deferral_count += 1
            if self._deferral_count < _MAX_DEFERRALS:
                return make_value_reply([False, failure_reason, 0.0])
        except Exception as error:
            failure_reason = f"{error}"[:200]
        cost_seconds = time.thread_time() - start_time
        budget_seconds = max(_MIN_BUDGET_SECONDS, WORK_PER_CHECKPOINT * cost_seconds)
        # A memory checkpoint relies on no analysis of the user's code, so it is preferred.
        needs_memory_checkpoint = state.has_user_code or not state.is_complete
        if needs_memory_checkpoint:
            budget_seconds = max(budget_seconds, self._memory_checkpoint_interval)
        self._reset_budget(budget_seconds, needs_memory_checkpoint)
        return make_value_reply([state.is_complete, failure_reason, cost_seconds], state.data)

"""Records the steps and episodes that a controller returns, for metrics and the run directory."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentenv.faults import DeclaredFault, Fault, FaultKind
from agentenv.metrics.episode_stats import Episode, classify_episode
from agentenv.metrics.guest_names import list_env_names
from agentenv.metrics.monitor import Monitor
from agentenv.metrics.recorder import EpisodeRow
from agentenv.scheduler.manager import GuestHandle
from agentenv.vector.env_state import EnvStateTable
from agentenv.vector.results import ResultTable
from agentenv_guest.protocol.packed_info import unpack_info

# The length of an episode whose start was not recorded. It stays negative as steps are added.
_UNKNOWN_LENGTH = -(2**62)


def get_declared_fault(states: EnvStateTable, env_id: int, info: Mapping[str, Any]) -> Fault | None:
    """Return the fault that the engine declared for the env's latest step, if any.

    `info` is the info of that step. An env can set `info["fault"]` itself, but only to plain data.
    """
    if "fault" not in info:
        return None
    if fault := states.records[env_id].declared_fault:
        return fault if isinstance(info["fault"], DeclaredFault) else None
    # A save stores an unread result's fault as a plain str.
    is_saved_fault = env_id in states.consecutive_faults
    return Fault(FaultKind.FROM_SAVE, str(info["fault"])) if is_saved_fault else None


def _get_optional_fields(episode: Episode) -> dict[str, Any]:
    """Return the fields that an episode's record contains only if they are set."""
    fields = {
        "task": episode.task,
        "failure_reason": episode.failure_reason,
        "fault": episode.faults[0] if episode.faults else None,
        "success": episode.success,
    }
    return {key: value for key, value in fields.items() if value is not None}


class EpisodeRecorder:
    """Accumulates each env's episode return and length, and the latency of its requests.

    It reads results from the `ResultTable`, so a result must be recorded before it is taken.
    """

    def __init__(
        self,
        monitor: Monitor,
        guest_handles: Sequence[GuestHandle],
        results: ResultTable,
        states: EnvStateTable,
    ) -> None:
        self._episode_log = monitor.recorder.episodes if monitor.recorder else None
        self._results = results
        self._states = states
        self._names = [
            (handle.group.id, env_name)
            for handle in guest_handles
            for env_name in list_env_names(handle.metrics.name, len(handle.env_indices))
        ]
        self._metrics_by_env = [
            handle.metrics.environment_metrics
            for handle in guest_handles
            for _ in handle.env_indices
        ]
        # Each distinct metrics object, with the mask and the number of the envs that share it.
        self._metrics_groups = []
        for metrics in {id(metrics): metrics for metrics in self._metrics_by_env}.values():
            mask = np.array([env_metrics is metrics for env_metrics in self._metrics_by_env])
            self._metrics_groups.append((metrics, mask, int(mask.sum())))

        env_count = len(self._metrics_by_env)
        self._returns = np.zeros(env_count)
        self._send_times = np.zeros(env_count)
        # An episode's length is `_batch_count + _length_offsets[env_id]`, so that a lockstep step
        # increments one integer instead of an array.
        self._batch_count = 0
        self._length_offsets = np.zeros(env_count, np.int64)
        # A memoryview is much faster than its array for access to a single element.
        self._returns_view: Any = self._returns.data
        self._length_offsets_view: Any = self._length_offsets.data
        self._terminated_view = results.terminated.data
        self._seeds: list[int | None] = [None] * env_count
        self._is_resetting = np.zeros(env_count, np.bool_)
        autoreset_mode = guest_handles[0].group.options.autoreset_mode
        self._resets_next_step = autoreset_mode == "next-step"
        self._resets_same_step = autoreset_mode == "same-step"

    def record_reset(self, env_ids: Sequence[int]) -> None:
        """Record a reset that has been sent. The length is -1 until its result is recorded."""
        id_array = np.asarray(env_ids)
        for env_id in id_array[self._length_offsets[id_array] > -self._batch_count].tolist():
            self._metrics_by_env[env_id].abandoned_count += 1
        self._returns[id_array] = 0.0
        self._length_offsets[id_array] = -self._batch_count - 1
        self._is_resetting[id_array] = True
        self._send_times[id_array] = time.perf_counter()
        for env_id in env_ids:
            self._seeds[env_id] = self._states.records[env_id].episode_seed

    def record_send(self, env_ids: Sequence[int] | slice | int) -> None:
        self._send_times[env_ids] = time.perf_counter()

    def record_lockstep_batch(self, latency_seconds: float) -> None:
        """Record the results of a step of all envs."""
        for metrics, _, env_count in self._metrics_groups:
            metrics.step_latency.add_sample(latency_seconds, env_count)
        self._batch_count += 1
        self._returns += self._results.rewards
        if done_ids := self._results.done_flags.nonzero()[0].tolist():
            self._finish_episodes(done_ids)

    def record_results(self, id_array: np.ndarray) -> None:
        """Record the results of a `reset` or a `recv`."""
        latencies = time.perf_counter() - self._send_times[id_array]
        is_reset = self._is_resetting[id_array]
        has_resets = is_reset.any()
        for metrics, mask, _ in self._metrics_groups:
            is_in_group = mask[id_array]
            metrics.step_latency.add_samples(latencies[is_in_group & ~is_reset])
            if has_resets:
                metrics.reset_latency.add_samples(latencies[is_in_group & is_reset])
        self._is_resetting[id_array] = False
        self._length_offsets[id_array] += 1
        self._returns[id_array] += self._results.rewards[id_array]
        self._finish_episodes(id_array[self._results.done_flags[id_array] != 0].tolist())

    def record_result(self, env_id: int) -> None:
        """Record the result of an independent reset or step."""
        metrics = self._metrics_by_env[env_id]
        histogram = metrics.reset_latency if self._is_resetting[env_id] else metrics.step_latency
        histogram.add_sample(time.perf_counter() - self._send_times.item(env_id))
        self._is_resetting[env_id] = False
        self._length_offsets[env_id] += 1
        self._returns[env_id] += self._results.rewards[env_id]
        if self._results.done_flags[env_id]:
            self._finish_episodes([env_id], is_independent=True)

    def discard_open_episodes(self) -> None:
        """Exclude the current episodes, after a batch that raised and so was not recorded."""
        self._length_offsets[:] = _UNKNOWN_LENGTH

    def record_truncation(self, env_id: int, info: dict[str, Any]) -> None:
        """Record the env's current episode as truncated, with `info` as its final info."""
        self._results.infos[env_id] = info
        self._finish_episodes([env_id], is_independent=True)
        del self._results.infos[env_id]

    def record_failed_step(self, env_id: int, fault: Fault) -> None:
        """Record that an independent step raised EnvError for `fault`, which ended its episode."""
        self._length_offsets[env_id] += 1
        self._finish_episodes([env_id], is_independent=True, step_fault=fault)

    def _finish_episodes(
        self, env_ids: list[int], is_independent: bool = False, step_fault: Fault | None = None
    ) -> None:
        returns, offsets, seeds = self._returns_view, self._length_offsets_view, self._seeds
        infos, batch_count = self._results.infos, self._batch_count
        rows: list[EpisodeRow] = []
        # In next-step mode the next step is the autoreset, so the new length starts at -1.
        initial_offset = -batch_count - (self._resets_next_step and not is_independent)
        has_final_info = self._resets_same_step and not is_independent
        for env_id in env_ids:
            total_reward = returns[env_id]
            length = batch_count + offsets[env_id]
            seed = seeds[env_id]
            returns[env_id], offsets[env_id], seeds[env_id] = 0, initial_offset, None
            if length < 1:  # The start was not recorded, or this result is the fault of a reset.
                continue
            info = unpack_info(infos[env_id]) if env_id in infos else {}
            if has_final_info and isinstance(final_info := info.get("final_info"), dict):
                info = final_info
            fault = step_fault or (get_declared_fault(self._states, env_id, info) if info else None)
            terminated = bool(self._terminated_view[env_id])
            episode = classify_episode(
                total_reward, length, info, terminated=terminated, fault=fault
            )
            self._metrics_by_env[env_id].episode_stats.add_episode(episode)
            if self._episode_log is not None:
                fields = _get_optional_fields(episode) if info or fault else None
                rows.append(
                    (self._names[env_id], seed, total_reward, length, episode.outcome, fields)
                )
        if rows and self._episode_log is not None:
            self._episode_log.append((time.time(), rows))

    def export_entry(self, env_id: int) -> list[Any]:
        """Return the env's open episode as plain data. Saves store it, so its order is frozen."""
        return [
            self._returns.item(env_id),
            self._batch_count + self._length_offsets.item(env_id),
            self._seeds[env_id],
            bool(self._is_resetting[env_id]),
        ]

    def restore_entry(self, env_id: int, entry: list[Any] | None) -> None:
        total_reward, length, seed, is_resetting = entry or (0.0, _UNKNOWN_LENGTH, None, False)
        self._returns[env_id] = total_reward
        self._length_offsets[env_id] = length - self._batch_count
        self._seeds[env_id] = seed
        self._is_resetting[env_id] = is_resetting
        self._send_times[env_id] = time.perf_counter()

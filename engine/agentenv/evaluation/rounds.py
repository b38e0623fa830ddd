"""Fits a scenario within its capacity limits, for the commands that can queue episodes.

An environment may get fewer envs than its `count`. If there is not capacity for one env of each
environment, the environments run in consecutive rounds.
"""

import logging
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from agentenv.errors import CapacityError, EnvError, ScenarioError
from agentenv.scheduler import admission
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.manager import GuestManager
from agentenv.scheduler.plan import EnvGroup
from agentenv.vector.controller import VectorController
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.saves import LoadedSave

logger = logging.getLogger("agentenv")
_MAX_FREE_MEMORY_FRACTION = 0.75  # for a round that had to shrink, and would otherwise use all
_RESERVED_FILE_COUNT = 64  # descriptors that an engine opens before its admission check
_MAX_START_ATTEMPTS = 3  # free memory can decrease between the measurement and the start


def get_capacity(groups: Sequence[EnvGroup]) -> HostCapacity:
    """Return the host's capacity. A cluster's is unknown before connecting, so it is unlimited."""
    if any(group.options.cluster for group in groups):
        return HostCapacity(sys.maxsize, 0, sys.maxsize, sys.maxsize)
    capacity = admission.get_host_capacity()
    return capacity._replace(open_fd_count=capacity.open_fd_count + _RESERVED_FILE_COUNT)


def _check_admission(
    groups: Sequence[EnvGroup], capacity: HostCapacity, guest_memory: Mapping[str, int]
) -> None:
    admission.check_before_start(groups, capacity)
    if all(group.id in guest_memory for group in groups):
        memory_sizes = [guest_memory[group.id] for group in groups]
        admission.check_measured_memory(groups, memory_sizes, capacity)


def _limit_env_counts(
    groups: Sequence[EnvGroup], max_count: int, extra_count: int = 0
) -> list[EnvGroup]:
    """Limit each group to `max_count` envs, or one more for the first `extra_count` groups."""
    return [
        replace(group, count=min(group.count, max_count + (index < extra_count)))
        for index, group in enumerate(groups)
    ]


def _fit_round(
    pending_groups: Sequence[EnvGroup], capacity: HostCapacity, guest_memory: Mapping[str, int]
) -> list[EnvGroup]:
    """Return the longest prefix of `pending_groups` that fits, with the envs divided evenly.

    `guest_memory` has the bytes of one guest, for each group id that has been measured.
    """

    def exceeds_capacity(groups: Sequence[EnvGroup]) -> bool:
        try:
            _check_admission(groups, capacity, guest_memory)
        except CapacityError, ScenarioError:
            return True
        return False

    def exceeds_with_one_env_per_group(group_count: int) -> bool:
        return exceeds_capacity(_limit_env_counts(pending_groups[:group_count], 1))

    # An exponential search keeps the cost independent of the number of groups in later rounds.
    upper_bound = 2
    while upper_bound < len(pending_groups) and not exceeds_with_one_env_per_group(upper_bound):
        upper_bound *= 2
    candidates = pending_groups[:upper_bound]
    if not exceeds_capacity(candidates):
        return list(candidates)
    _check_admission(_limit_env_counts(candidates[:1], 1), capacity, guest_memory)

    # Binary searches for the number of groups, the envs per group, and the groups with one more.
    capacity = capacity._replace(
        available_bytes=int(capacity.available_bytes * _MAX_FREE_MEMORY_FRACTION)
    )
    group_count = 1 + bisect_left(
        range(2, len(candidates) + 1), True, key=exceeds_with_one_env_per_group
    )
    groups = candidates[:group_count]
    max_count = 1 + bisect_left(
        range(2, max(group.count for group in groups) + 1),
        True,
        key=lambda count: exceeds_capacity(_limit_env_counts(groups, count)),
    )
    extra_count = bisect_left(
        range(1, group_count),
        True,
        key=lambda count: exceeds_capacity(_limit_env_counts(groups, max_count, count)),
    )
    return _limit_env_counts(groups, max_count, extra_count)


def plan_rounds(groups: Sequence[EnvGroup]) -> Iterator[list[EnvGroup]]:
    """Yield each round's groups without starting a guest. Measured memory may shrink a round."""
    capacity = get_capacity(groups)
    while groups:
        round_groups = _fit_round(groups, capacity, {})
        yield round_groups
        groups = groups[len(round_groups) :]


def _measure_guest(group: EnvGroup) -> tuple[int, HostCapacity]:
    """Start one trial guest, and return its memory in bytes and the provider's capacity.

    The guest is reset first, because a task's browser or server starts at the first reset.
    """
    disabled_options = dict.fromkeys(("run_dir", "monitoring", "chaos", "memory_budget_mb"))
    options = group.options.model_copy(update=disabled_options)
    driver = BlockingDriver.start([replace(group, count=group.envs_per_guest, options=options)])
    try:
        with suppress(EnvError):  # an episode will report the same error
            driver.reset(driver.controller)
        capacity = driver.controller.manager.provider.get_capacity()
        # The plan counts processes for `options.backend`, and `auto` may have selected microVMs.
        planned_count, actual_count = (
            admission.count_host_processes(group.profile, backend, options.vcpu_count)
            for backend in (options.backend, driver.controller.guest_handles[0].backend)
        )
        process_limit = capacity.process_limit * planned_count // actual_count
        return driver.measure_guest_memory(), capacity._replace(process_limit=process_limit)
    finally:
        driver.close()


class RoundScheduler:
    """Starts an engine for each round, until `pending_groups` is empty."""

    def __init__(self, groups: Sequence[EnvGroup], use_group_seed: bool = False) -> None:
        """With `use_group_seed`, all guests of a group construct their envs from the same seed."""
        self.pending_groups = list(groups)
        self.start_seconds = 0.0
        self._use_group_seed = use_group_seed
        self._guest_memory: dict[str, int] = {}  # bytes of one guest, for each measured group
        self._manager: GuestManager | None = None

    def get_memory_bytes(self) -> int | None:
        """Return the memory of all guests, or None between rounds. Thread-safe."""
        manager = self._manager
        return manager.monitor.get_memory_bytes() if manager else None

    @contextmanager
    def start_next_round(
        self, loaded_save: LoadedSave | None = None
    ) -> Iterator[tuple[BlockingDriver, list[VectorController]]]:
        """Start the next groups, or those of `loaded_save`, with one controller for each group."""
        start_time = time.monotonic()
        if loaded_save:
            driver, controllers = BlockingDriver.start_per_group(
                loaded_save.groups, loaded_save.saved_guests
            )
        else:
            driver, controllers = self._start_pending_groups()
        try:
            if loaded_save:
                loaded_save.restore_host_state(controllers)
            for group, controller in zip(self.pending_groups, controllers, strict=False):
                if controller.env_count < group.count:
                    logger.info(
                        "environment %r runs on %d of its %d requested envs",
                        group.id,
                        controller.env_count,
                        group.count,
                    )
            del self.pending_groups[: len(controllers)]
            self.start_seconds += time.monotonic() - start_time
            self._manager = driver.controller.manager
            yield driver, controllers
        finally:
            self._manager = None
            driver.close()

    def _start_pending_groups(self) -> tuple[BlockingDriver, list[VectorController]]:
        failure_count = 0
        while True:
            groups = self._select_next_groups(is_retry=failure_count > 0)
            # In the form of saved guests: a construction seed, and no restore point.
            guest_seeds: list[Any] = [
                (group.options.seed, None) for group in groups for _ in range(group.guest_count)
            ]
            try:
                return BlockingDriver.start_per_group(
                    groups, guest_seeds if self._use_group_seed else ()
                )
            except CapacityError:
                failure_count += 1
                if failure_count == _MAX_START_ATTEMPTS:
                    raise

    def _select_next_groups(self, is_retry: bool) -> list[EnvGroup]:
        capacity = get_capacity(self.pending_groups)
        groups = _fit_round(self.pending_groups, capacity, {})
        # In other cases the engine's own admission check suffices, and no trial guest is needed.
        needs_measurement = is_retry or any(
            group.options.memory_budget_mb
            or (group.profile.runs_containers and group.guest_count > 1)
            for group in groups
        )
        if not needs_measurement:
            return groups
        for group in groups:
            if is_retry or group.id not in self._guest_memory:
                memory_bytes, capacity = _measure_guest(group)
                previous_bytes = self._guest_memory.get(group.id, 0)
                self._guest_memory[group.id] = max(memory_bytes, previous_bytes)
        return _fit_round(groups, capacity, self._guest_memory)

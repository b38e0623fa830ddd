"""Isolates the uses of the undocumented attributes of TRL's GRPO trainers.

TRL passes an environment only its dataset row, and the rows of two groups may be equal. So the
group of a rollout is read from the trainer that created the environment. Each use has a test in
tests/integrations/test_trl.py or test_trl_async.py. This module does not import TRL.
"""

from collections.abc import Sized
from typing import Any

import numpy as np

from agentenv.utils.call_stack import find_calling_instance

_STREAMED_EPOCH_LENGTH = 1 << 20  # Separates the epochs of a dataset that has no length.


class SyncTrainerGroups:
    """Numbers the groups of `GRPOTrainer`, identically on every rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._batch: list[Any] | None = None
        self._first_index = self._group_count = 0

    def get_group_index(self, environment: object) -> int | None:
        """Return the index of the group that is resetting `environment`, or None if none is."""
        trainer, args = self._trainer, self._trainer.args
        batch = trainer.environments  # A new list for each batch, with this rank's rollouts.
        if environment not in (batch or ()):
            return None
        is_training = trainer.model.training
        group_size = trainer.num_generations if is_training else trainer.num_generations_eval
        if self._batch is None:  # After a resume, continue from the checkpoint's batch.
            micro_step = trainer.state.global_step * args.gradient_accumulation_steps
            batch_index = micro_step // (args.steps_per_generation * args.num_iterations)
            self._first_index = batch_index * args.generation_batch_size // args.num_generations
        if batch is not self._batch:
            self._batch = batch
            self._first_index += self._group_count
            self._group_count = len(batch) * trainer.accelerator.num_processes // group_size
        # A group's rollouts are consecutive in the concatenation of all ranks' batches.
        position = trainer.accelerator.process_index * len(batch) + batch.index(environment)
        return int(self._first_index + position // group_size)


class AsyncLoopGroups:
    """Numbers the groups of `AsyncGRPOTrainer`'s rollout loop by their position in the dataset."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def get_group_index(self, environment: object) -> int:
        """Return the current group's index. The loop does not advance while it awaits a reset."""
        loop = self._loop
        is_sized = isinstance(loop.dataset, Sized)
        epoch_length = len(loop.dataset) if is_sized else _STREAMED_EPOCH_LENGTH
        return int(loop._epoch * epoch_length + loop._row_index)


def _unscore_faulted_rollouts(loop: Any, environment_class: type) -> None:
    """Make all rewards NaN for a rollout whose `environment_class` instance had a declared fault.

    The loop does not pass environments to reward functions, so they cannot do this themselves.
    """
    calculate_rewards = loop._calculate_rewards

    async def calculate_masked_rewards(group: Any) -> Any:
        rewards = await calculate_rewards(group)
        rewards[:, [entry == (environment_class, None) for entry in group.env_rewards]] = np.nan
        return rewards

    loop._calculate_rewards = calculate_masked_rewards


class TrainerRegistry:
    """The trainers that have called one environment factory."""

    def __init__(self) -> None:
        self._groups_by_trainer: dict[object, SyncTrainerGroups | AsyncLoopGroups] = {}

    def attach_to_caller(
        self, environment_class: type
    ) -> SyncTrainerGroups | AsyncLoopGroups | None:
        """Return the groups of the trainer that is creating an environment, or None if none is."""
        groups = self._groups_by_trainer
        if loop := find_calling_instance("trl.trainer.async_grpo_trainer", "AsyncRolloutLoop"):
            if loop not in groups:
                groups[loop] = AsyncLoopGroups(loop)
                _unscore_faulted_rollouts(loop, environment_class)
            return groups[loop]
        if trainer := find_calling_instance("trl.trainer.grpo_trainer", "GRPOTrainer"):
            return groups.setdefault(trainer, SyncTrainerGroups(trainer))
        return None

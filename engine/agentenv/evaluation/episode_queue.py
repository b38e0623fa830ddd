"""Distributes one environment's episodes to workers, and collects the results in episode order."""

from collections.abc import Iterator

from agentenv.errors import EnvError
from agentenv.evaluation.rollout import MAX_FAULTED_EPISODES
from agentenv.evaluation.trajectories import TrajectoryBuffer, TrajectoryWriter
from agentenv.metrics.episode_stats import FAULT, Episode
from agentenv.scheduler.plan import EnvGroup


class EpisodeQueue:
    def __init__(self, group: EnvGroup, trajectory_writer: TrajectoryWriter | None) -> None:
        self.id = group.id
        self.seed = group.options.seed or 0
        self.requested_count = group.options.episodes or 0
        # All workers share this iterator, so each index is taken once.
        self.pending_indices: Iterator[int] = iter(range(self.requested_count))
        # The results before the first unfinished episode. Later results are biased to short
        # episodes, so an interrupted evaluation must not count them.
        self.episodes: list[Episode] = []
        self._out_of_order_episodes: dict[int, Episode] = {}
        self._trajectory_writer = trajectory_writer

    def add_result(self, index: int, episode: Episode, trajectory: TrajectoryBuffer | None) -> None:
        """Store the result of episode `index`, and move all that are now in order to `episodes`.

        Raises:
            EnvError: If each of the first `MAX_FAULTED_EPISODES` episodes ended in a fault.
        """
        if self._trajectory_writer and trajectory:
            header = {
                "environment": self.id,
                "episode": index,
                "seed": self.seed + index,
                "task": episode.task,
                "return": episode.total_reward,
                "success": episode.success,
                "failure_reason": episode.failure_reason,
            }
            self._trajectory_writer.spool_episode(header, trajectory)
        self._out_of_order_episodes[index] = episode
        while (next_index := len(self.episodes)) in self._out_of_order_episodes:
            if self._trajectory_writer:
                self._trajectory_writer.commit_episode(self.id, next_index)
            self.episodes.append(self._out_of_order_episodes.pop(next_index))
            self._check_fault_limit()

    def _check_fault_limit(self) -> None:
        is_at_limit = len(self.episodes) == MAX_FAULTED_EPISODES
        if is_at_limit and all(episode.outcome == FAULT for episode in self.episodes):
            raise EnvError(
                f"none of the first {MAX_FAULTED_EPISODES} episodes of {self.id!r} "
                f"could be completed: {self.episodes[-1].faults[-1]}"
            )

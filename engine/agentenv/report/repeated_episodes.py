"""Filters out the episodes that `agentenv run --resume` ran again, so that each counts once."""

from pathlib import Path

from agentenv.metrics.episode_stats import FAULT
from agentenv.metrics.records import Record
from agentenv.report.fields import parse_timestamp


class RepeatedEpisodeFilter:
    """Rejects each episode that `agentenv run` finished after a save that was later resumed."""

    def __init__(self, descriptions: dict[Path, Record]) -> None:
        self.rejected_count = 0
        resumes = [
            (save_time, resume_time)
            for description in descriptions.values()
            if (save_time := parse_timestamp(description.get("resumed_from")))
            and (resume_time := parse_timestamp(description.get("started")))
        ]
        # By engine directory: the time of the earliest save that a later engine resumed.
        self._cutoff_times: dict[Path, float] = {}
        for directory, description in descriptions.items():
            start_time = parse_timestamp(description.get("started")) or 0
            save_times = [
                save_time for save_time, resume_time in resumes if resume_time > start_time
            ]
            if save_times and "resumed_from" in description:  # only `agentenv run` sets this key
                self._cutoff_times[directory] = min(save_times)

    def accept_record(self, engine_directory: Path, episode: Record) -> bool:
        """Return whether `episode` counts. A fault always does, as a resume does not repeat it."""
        cutoff_time = self._cutoff_times.get(engine_directory)
        if cutoff_time is None or episode.get("outcome") == FAULT:
            return True
        is_repeated = (parse_timestamp(episode.get("time")) or 0) > cutoff_time
        self.rejected_count += is_repeated
        return not is_repeated

"""Reads one env's log from a run directory incrementally, across segments and resumed runs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from agentenv.errors import UsageError
from agentenv.metrics import records
from agentenv.metrics.guest_names import EnvRange
from agentenv.metrics.records import LOGS_DIRECTORY, RECORDS_DIRECTORY, Record
from agentenv.utils.text import escape_controls, format_suggestion

_MAX_LISTED_LOG_NAMES = 5


def _is_log_of_env(guest_name: str, env_name: str) -> bool:
    """Return whether the guest hosts the env. Envs that share a guest share its log."""
    if guest_name in (env_name, f"{env_name}-0"):
        return True
    env_range = EnvRange.parse_name(guest_name)
    return env_range is not None and env_range.contains_env(env_name)


class EnvLogReader:
    def __init__(self, run_directory: Path, env_name: str) -> None:
        """Find the logs of `env_name`, for which a number `N` is short for `env-N`.

        Raises:
            UsageError: If `run_directory` is not a run directory, or has no log of the env.
        """
        records.read_engine_descriptions(run_directory)  # validates the directory
        log_names = {
            name
            for name, path in records.iter_all_segments(run_directory)
            if path.parent.name == LOGS_DIRECTORY
        }
        env_name = f"env-{env_name}" if env_name.isdecimal() else env_name
        self._run_directory = run_directory
        self._log_names = [name for name in sorted(log_names) if _is_log_of_env(name, env_name)]
        if not self._log_names:
            listed_names = ", ".join(sorted(log_names)[:_MAX_LISTED_LOG_NAMES]) or "none"
            hint = format_suggestion(env_name, log_names) or f" Available logs: {listed_names}."
            raise UsageError(escape_controls(f"{run_directory} has no log of {env_name!r}.{hint}"))
        self._read_offsets: dict[Path, int] = {}

    def _iter_segments(self) -> Iterator[Path]:
        pattern = f"{RECORDS_DIRECTORY}/*/{LOGS_DIRECTORY}"
        for directory in sorted(self._run_directory.glob(pattern)):
            for name in self._log_names:
                yield from records.list_segments(directory, name)

    def read_new_records(self) -> Iterator[Record]:
        """Yield the records written since the last call. A partial line is left for the next."""
        for path in self._iter_segments():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                offset = file.seek(self._read_offsets.get(path, 0))
                data = file.read()
                complete_lines = data[: data.rfind(b"\n") + 1]
                self._read_offsets[path] = offset + len(complete_lines)
                yield from records.parse_records(complete_lines.splitlines())

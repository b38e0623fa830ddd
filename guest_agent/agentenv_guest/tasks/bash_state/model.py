"""The state of a bash process, and the shell code with which bash reports its part of it.

Bash flushes its output after each line, so one `printf` writes all the single values. The code
runs at the top level, because a function or a sourced file would not see the DEBUG trap.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

SCRIPT_FD, COMMAND_FD, OUTPUT_FD, STATUS_FD = 60, 61, 62, 63
SCRIPT_PATH = f"/proc/self/fd/{SCRIPT_FD}"
STATE_TIMEOUT = 10.0
DUMP_PREFIX = b"state\0"
SECTION_SEPARATOR = b"\0--\0"
# The part of the state that any external program changes: the last pid and the hash table.
VOLATILE_DUMP_COMMANDS = (
    rb"\builtin mapfile -t _loadavg </proc/loadavg",
    (
        rb"""\builtin printf '%s\0' state "${_loadavg##* }" "${!BASH_CMDS[@]}" """
        rb'''"${BASH_CMDS[@]}"'''
    ),
    rb"\builtin unset -v _loadavg",
    rb"\builtin hash",
)
# The variables come last, so that they include the effects of a DEBUG trap on the other commands.
FULL_DUMP_COMMANDS = (
    *VOLATILE_DUMP_COMMANDS,
    b"_set_options=$SHELLOPTS",
    rb"\builtin set +u",  # In bash 4.4, even `${!-}` is an error before the first job.
    (
        rb"""\builtin printf '%s\0' '' -- $$ "$0" "${!-}" "$BASHOPTS" "$_set_options" """
        rb'''"${SECONDS-}" "${BASH_VERSION-}" "$#" "$@" "${DIRSTACK[@]}"'''
    ),
    rb"[[ $_set_options != *nounset* ]]||\builtin set -u",
    rb"\builtin unset -v _set_options",
    rb"\builtin umask -p",
    rb"\builtin trap -p",
    rb"\builtin alias -p",
    rb"\builtin complete -p",
    rb"\builtin enable -n",
    rb"\builtin printf '\0'",
    rb"\builtin declare -f",
    rb"\builtin printf '\0'",
    rb"\builtin declare -p",
)

# Takes shell code, a timeout and the word to report. Returns that, or None if bash does not reply.
ExecuteCode = Callable[[bytes, float, bytes], int | None]


class Dump(NamedTuple):
    """The output of `FULL_DUMP_COMMANDS` after `SECTION_SEPARATOR`."""

    shell_pid: bytes
    shell_name: bytes
    last_job_pid: bytes
    shopt_options: bytes
    set_options: bytes
    seconds: bytes
    version: bytes
    arguments: list[bytes]
    directory_stack: list[bytes]  # The first is the logical working directory.
    settings: bytes  # Statements for the umask, traps, aliases, completions and builtins.
    functions: bytes
    variables: bytes


def parse_dump(data: bytes) -> Dump:
    """Split `data` into its fields, or raise ValueError."""
    pid, name, job_pid, shopt_options, set_options, seconds, version, count, *rest = data.split(
        b"\0"
    )
    *directory_stack, settings, functions, variables = rest[int(count) :]
    return Dump(
        *(pid, name, job_pid, shopt_options, set_options, seconds, version),
        *(rest[: int(count)], directory_stack, settings, functions, variables),
    )


class OpenFile(NamedTuple):
    """An open file description of the shell. The empty path stands for the output pipe."""

    fds: Sequence[int]
    path: bytes
    flags: int
    offset: int


class ShellState(NamedTuple):
    """Stored in saves as a plain tuple, so the field order cannot change.

    Attributes:
        script: Only in saves of release 1, where it restores the whole state.
        last_pid: The pid that the container's PID namespace has allocated last.
        dump: The input of `parse_dump`. Without it or `script`, no bash is running.
        hash_table: The names, then the paths, then the output of `hash`, separated by NULs.
        working_directory: The physical one, as /proc shows it.
        seconds_origin: The Unix time at which SECONDS was 0.
        random_statement: Shell code that puts the generator of RANDOM in its state.
        finished_jobs: The pid and exit code of each process for which `wait` succeeds.
        rlimits: The resource, soft limit and hard limit of each rlimit that has changed.
        open_files: The fields of each `OpenFile`.
        pending_output: Output that is not yet in an observation, and the number of bytes cut.
    """

    script: bytes = b""
    exit_code: int = 0
    last_pid: int = 0
    needs_profile: bool = False
    dump: bytes = b""
    hash_table: bytes = b""
    working_directory: bytes = b""
    seconds_origin: float = 0.0
    random_statement: bytes = b""
    finished_jobs: Sequence[tuple[int, int]] = ()
    rlimits: Sequence[tuple[int, int, int]] = ()
    open_files: Sequence[tuple[Sequence[int], bytes, int, int]] = ()
    pending_output: tuple[bytes, int] = (b"", 0)

    def get_shell_pid(self) -> str:
        return self.dump.partition(b"\0")[0].decode()

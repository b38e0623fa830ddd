"""Runs a Harbor task's tests, isolated from the agent's processes, which keep running.

The tests and the reward files are on a filesystem that only the grader's mount namespace has.
"""

import contextlib
import errno
import os
import re
import stat
from functools import partial
from typing import NamedTuple

from agentenv_guest.system import file_tree, linux, namespaces
from agentenv_guest.system.file_tree import TreeEntry
from agentenv_guest.tasks import grading
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.container.root_filesystem import make_directories
from agentenv_guest.tasks.container.runtime import GRADER_DIRECTORY
from agentenv_guest.tasks.harbor import artifacts, rewards
from agentenv_guest.tasks.harbor.rewards import RewardEvidence

# The grader's mount point for each subdirectory of GRADER_DIRECTORY.
_MOUNT_POINTS = {"tests": "/tests", "verifier": rewards.VERIFIER_DIRECTORY}
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_MAX_SOURCE_BYTES = 1 << 20
_FIRST_SIGNAL_EXIT_CODE = 129


class TestFiles(NamedTuple):
    """The contents of /tests.

    Attributes:
        entries: The files to mount, or none if the image has them.
        script: The text of test.sh.
        text: The text of all files, without comment lines.
    """

    entries: list[TreeEntry]
    script: str
    text: str

    @classmethod
    def from_entries(cls, entries: list[TreeEntry]) -> TestFiles:
        texts = {
            name: data.decode(errors="replace")
            for name, mode, data in entries
            if stat.S_ISREG(mode) and len(data) < _MAX_SOURCE_BYTES and not name.endswith(".md")
        }
        text = _COMMENT_LINE.sub("", "\n".join(texts.values()))
        return cls(entries, texts.get("./test.sh", ""), text)


class VerifierRun(NamedTuple):
    """The result of test.sh.

    Attributes:
        process: If it has an `error`, `evidence` has no files.
        entries: The contents of /logs/verifier.
        omitted_paths: The paths that were too large to be copied.
    """

    process: grading.GraderProcessResult
    evidence: RewardEvidence
    entries: list[TreeEntry]
    omitted_paths: list[str]

    @classmethod
    def from_error(cls, error: str) -> VerifierRun:
        return cls(grading.GraderProcessResult.from_error(error), RewardEvidence({}), [], [])


def _pin_directory(path: str) -> None:
    """Make `path` a mount point in the agent's mount namespace.

    The agent could remove or rename a directory that is a mount point only for the grader.
    """
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o755)
    # Mount by descriptor, because the agent may replace `path` with a symlink at any time.
    directory_fd = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    linux.bind_mount(f"/proc/self/fd/{directory_fd}", f"/proc/self/fd/{directory_fd}")
    try:
        os.rmdir(path)  # EBUSY proves that `path` still names the mount point.
    except OSError as error:
        if error.errno == errno.EBUSY:
            return
    raise OSError(f"{path} was replaced while the tests were being mounted")


def _mount_grader_directories(tree_fds: dict[str, int]) -> None:
    for path in ("/logs", *map(_MOUNT_POINTS.__getitem__, tree_fds)):
        _pin_directory(path)
    linux.unshare(os.CLONE_NEWNS)
    for name, tree_fd in tree_fds.items():
        linux.attach_tree(tree_fd, _MOUNT_POINTS[name])


def _populate_grader_directory(entries: list[TreeEntry], owner_uid: int) -> None:
    tests_directory = f"{GRADER_DIRECTORY}/tests"
    executable_entries = [(path, mode | 0o755, data) for path, mode, data in entries]
    file_tree.write_tree(tests_directory, executable_entries)
    for path, *_ in entries:
        os.lchown(f"{tests_directory}/{path}", owner_uid, owner_uid)
    make_directories(f"{GRADER_DIRECTORY}/verifier", owner_uid, 0o777)


def run_tests(
    container: Container,
    tests: TestFiles,
    user: str | None,
    env_vars: dict[str, str],
    timeout: float,
) -> VerifierRun:
    """Run /tests/test.sh, and read what it leaves in /logs/verifier, even after a timeout."""
    with contextlib.ExitStack() as stack:

        def own_fd(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        namespaces.mount_limited_tmpfs(GRADER_DIRECTORY, container.env_spec.limits.disk_mb << 20)
        stack.callback(linux.unmount, GRADER_DIRECTORY)
        script_fd = None
        try:
            _populate_grader_directory(tests.entries, container.runtime.root_uid)
            if tests.script and tests.entries:
                script_fd = own_fd(os.open(f"{GRADER_DIRECTORY}/tests/test.sh", os.O_RDONLY))
        except OSError as error:
            return VerifierRun.from_error(f"could not be copied in, within disk_mb ({error})")
        names = _MOUNT_POINTS if tests.entries else ["verifier"]
        tree_fds = {name: own_fd(linux.clone_tree(f"{GRADER_DIRECTORY}/{name}")) for name in names}
        output_directory = f"{GRADER_DIRECTORY}/verifier"
        output_fd = own_fd(os.open(output_directory, os.O_DIRECTORY))
        recorder, command = None, "exec /tests/test.sh 2>&1"
        if rewards.is_written_by_shell(tests.script, tests.text):
            bash_env = (container.env_vars | env_vars).get("BASH_ENV")
            recorder = rewards.ShellWriteRecorder(stack, bash_env)
            command = f"{recorder.assignment} {command}"
        fds = recorder.fds if recorder else {}
        earlier_pids = set(container.usage.list_pids())
        process = grading.run_grader_process(
            container,
            ProcessSpec(["bash", "-c", command], fds, user, env_vars=env_vars),
            timeout,
            partial(_mount_grader_directories, tree_fds),
        )
        evidence = RewardEvidence(
            rewards.read_files(output_fd),
            recorder.read_writes() if recorder else None,
            rewards.find_named_files(tests.text),
        )
        reason = process.error
        # bash reads a script as it runs it, so the code under test could add commands to it.
        if script_fd is not None and _was_rewritten(script_fd, tests.script):
            reason = "had its test.sh rewritten while it ran"
        elif not reason and evidence.files != evidence.shell_writes:
            has_orphans = not earlier_pids.issuperset(container.usage.list_pids())
            if process.exit_code >= _FIRST_SIGNAL_EXIT_CODE:
                reason = f"was killed (exit code {process.exit_code})"
            elif not recorder and has_orphans and rewards.are_files_changing(output_fd):
                reason = "left a process that kept writing the reward"
        if reason:
            process, evidence = process._replace(error=reason), RewardEvidence({})
        entries, omitted_paths = artifacts.read_tree(output_directory, container.max_transfer_bytes)
        omitted_paths = [
            path.replace(output_directory, rewards.VERIFIER_DIRECTORY, 1) for path in omitted_paths
        ]
        return VerifierRun(process, evidence, entries, omitted_paths)


def _was_rewritten(script_fd: int, script: str) -> bool:
    return os.pread(script_fd, _MAX_SOURCE_BYTES, 0).decode(errors="replace") != script

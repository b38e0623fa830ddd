"""Commands, streams, terminals and signals in a sandbox."""

import errno
import hashlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from support.helpers import TIMEOUT_SCALE, wait_until
from support.sandboxes import count_sleeps, read_until, run_checked


def test_exec_returns_exit_code_and_separate_streams(sandbox):
    result = sandbox.exec(
        "echo $A $PWD; cat >/dev/stderr; exit 3", cwd="../tmp", env={"A": "b"}, stdin=b"\xff\0"
    )
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"b /tmp\n", b"\xff\0")
    assert (result.signal, result.timed_out) == (None, False)
    assert run_checked(sandbox, ["echo", "$A;", ""]) == "$A; \n"
    assert run_checked(sandbox, "cat; id -u; echo a >/dev/stdout", user="nobody") == "65534\na\n"
    assert [sandbox.exec(command).signal for command in ("kill $$", "exit 143")] == [15, None]


def test_exec_streams_large_input_and_keeps_end_of_output(sandbox):
    data = hashlib.shake_128().digest(3 << 20)
    result = sandbox.exec("tee /dev/stderr", stdin=data)
    assert (result.stdout == data, result.stderr == data, result.is_truncated) == (1, 1, False)
    result = sandbox.exec("cat", stdin=data, max_output_bytes=100)
    assert (result.stdout, result.is_truncated) == (data[-100:], True)
    assert run_checked(sandbox, "echo unread", stdin=data) == "unread\n"


def test_start_errors_are_typed(sandbox):
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        sandbox.exec(["no-such-program"])
    with pytest.raises(FileNotFoundError, match="/missing"):
        sandbox.spawn("true", cwd="/missing")
    with pytest.raises(PermissionError, match="/etc/passwd"):
        sandbox.exec(["/etc/passwd"])
    with pytest.raises(agentenv.UnknownUserError, match="stranger"):
        sandbox.spawn("true", user="stranger", pty=True)
    with pytest.raises(OSError) as error_info:
        sandbox.exec(["true", "a" * 200_000])
    assert error_info.value.errno == errno.E2BIG
    for name, value in [("command", []), ("command", "a\0"), ("timeout", 0), ("env", {"A": 1})]:
        with pytest.raises(agentenv.UsageError, match=name):
            sandbox.exec(**{"command": "true", name: value})
    assert sandbox.list_processes() == []


def test_timeout_kills_only_the_tree_of_its_command(sandbox):
    run_checked(sandbox, "(sleep 9876; :) & (while echo output; do sleep 0.01; done; touch dead) &")
    command = "(setsid env -i sleep 9876 &); sleep 9876 & echo partial; sleep 9876; touch next"
    result = sandbox.exec(command, timeout=0.5 * TIMEOUT_SCALE)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, b"partial\n")
    assert count_sleeps(sandbox) == 1
    assert sandbox.list_directory(".") == []


def test_kill_includes_the_child_of_a_fork_in_progress(sandbox):
    source = """if True:
        import mmap, os, signal
        mappings = [mmap.mmap(-1, 4096) for _ in range(10_000)]
        while os.fork():
            print(flush=True)
        signal.pause()
    """
    # With these mappings and processes, a fork takes about as long as a scan of /proc.
    run_checked(sandbox, "for _ in $(seq 60); do sleep 999 & done")
    for _ in range(6):
        process = sandbox.spawn(["python3", "-c", source, "9876"])
        process.read()
        process.kill()
        process.wait()
        assert count_sleeps(sandbox) == 0


def test_spawned_process_has_stdin_signals_and_its_pid(sandbox):
    process = sandbox.spawn("trap 'echo caught >&2' USR1; echo $$; cat; read line; exit 4")
    assert read_until(process, b"\n") == b"%d\n" % process.pid
    sandbox.get_process(process.pid).write("text")
    assert process.read() == ("stdout", b"text")
    process.send_signal(signal.SIGUSR1)
    process.close_stdin()
    assert list(process) == [("stderr", b"caught\n")]
    assert process.wait().exit_code == 4
    with pytest.raises(BrokenPipeError):
        process.write("late")
    with pytest.raises(ProcessLookupError):
        sandbox.get_process(process.pid)


def test_terminal_is_resized_and_interrupts_its_foreground_job(sandbox):
    process = sandbox.spawn(["bash", "--norc"], pty=True, rows=10, columns=100, user="nobody")
    process.write("stty size <$(tty)\n")
    read_until(process, b"10 100")
    process.resize(30, 120)
    process.write("stty size; sleep 9876\n")
    read_until(process, b"30 120")
    wait_until(lambda: count_sleeps(sandbox) == 1)
    process.write(b"\x03")
    wait_until(lambda: count_sleeps(sandbox) == 0)
    process.write("exit\n")
    assert process.wait().exit_code == 130


def test_unread_output_blocks_only_its_process(sandbox):
    process = sandbox.spawn("head -c 5000000 /dev/zero; touch finished")
    run_checked(sandbox, "sleep 0.3")
    assert sandbox.list_directory(".") == []
    assert sum(len(chunk.data) for chunk in process) == 5_000_000
    assert process.wait().exit_code == 0


def test_many_processes_run_at_once(sandbox):
    processes = [sandbox.spawn(["cat"]) for _ in range(40)]

    def echo_index(index):
        processes[index].write(str(index))
        processes[index].close_stdin()
        return int(b"".join(chunk.data for chunk in processes[index]))

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(echo_index, range(40))) == list(range(40))


ALLOCATING_PROGRAMS = {
    "sudden": "import time; a = b'a' * 2**28; time.sleep(50)",
    # Near the limit, a microVM's kernel evicts and reloads the interpreter's code.
    "gradual": (
        "import time; a = [b'a' * 2**26]\n"
        "for _ in range(3072): a.append(b'a' * 2**16); repr(sorted(map(str, range(20))))\n"
        "time.sleep(50)"
    ),
}


@pytest.mark.parametrize("growth", ALLOCATING_PROGRAMS)
def test_memory_limit_kills_the_command_and_not_the_sandbox(pool, growth):
    with pool.create(memory_mb=200) as sandbox:
        result = sandbox.exec(["python3", "-c", ALLOCATING_PROGRAMS[growth]])
        assert result.reached_limits == ("out of memory (memory_mb = 200)",)
        assert (result.signal, sandbox.restart_count) == (9, 0)

"""Helpers for the tests of the sandbox API."""

COUNT_SLEEPS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' | grep -c '^9876$'"


def run_checked(sandbox, command, **options):
    """Assert that `command` succeeds, and return its standard output as text."""
    result = sandbox.exec(command, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode()


def count_sleeps(sandbox):
    """Return how many processes have the argument 9876, as `sleep 9876` does."""
    return int(sandbox.exec(COUNT_SLEEPS).stdout)


def read_until(process, expected):
    output = b""
    while expected not in output:
        output += process.read().data
    return output

"""A pytest plugin: with `--passed-file`, a repeated run continues after the tests that passed."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--passed-file",
        type=Path,
        help="deselect the tests that this file lists, and append each test that passes",
    )


def pytest_configure(config):
    if path := config.getoption("passed_file"):
        config.pluginmanager.register(PassedTests(path))


class PassedTests:
    def __init__(self, path):
        self.path = path
        self.passed_phase_count = 0

    def pytest_collection_modifyitems(self, config, items):
        passed_ids = set(self.path.read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed_ids])
        items[:] = [item for item in items if item.nodeid not in passed_ids]

    def pytest_runtest_logstart(self):
        self.passed_phase_count = 0

    def pytest_runtest_logreport(self, report):
        self.passed_phase_count += report.passed
        if self.passed_phase_count == 3:  # Setup, call and teardown.
            with self.path.open("a") as file:
                file.write(f"{report.nodeid}\n")

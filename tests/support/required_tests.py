"""A pytest plugin: with `--require-selected`, every selected test must run and pass."""

import ast
import re

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--require-selected",
        action="store_true",
        help="fail the session if a selected test is skipped or does not run",
    )
    parser.addoption(
        "--allow-skip",
        action="append",
        default=[],
        metavar="REGEX",
        help="with --require-selected, accept a skip whose reason matches REGEX",
    )


def pytest_configure(config):
    if config.getoption("require_selected"):
        config.pluginmanager.register(RequiredTests(config.getoption("allow_skip")))


def find_marker_names(*nodes):
    return re.findall(r"\bmark\.(\w+)", " ".join(map(ast.unparse, nodes)))


def parse_test_markers(path):
    """Map each test function in `path` to its marker names, without importing the module."""
    module_markers, markers_by_test = [], {}
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.Assign(targets=[ast.Name("pytestmark")]):
                module_markers = find_marker_names(node.value)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name.startswith("test"):
                markers_by_test[name] = find_marker_names(*node.decorator_list)
    return {name: {*module_markers, *markers} for name, markers in markers_by_test.items()}


class UnimportedTest(pytest.Item):
    """A test of a module that skipped itself on import, so that `-m` can still select it."""

    def __init__(self, *, marker_names, skip_reason, **arguments):
        super().__init__(**arguments)
        self.skip_reason = skip_reason
        # These three markers are evaluated at setup and need their arguments.
        for name in marker_names - {"skipif", "timeout", "xfail"}:
            self.add_marker(name)

    def runtest(self):
        pytest.skip(self.skip_reason)

    def reportinfo(self):
        return self.path, 0, self.name


def get_skip_reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


class RequiredTests:
    def __init__(self, allowed_skip_patterns):
        self.allowed_skip_patterns = allowed_skip_patterns
        self.problems = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if not (report.skipped and isinstance(collector, pytest.Module)):
            return report
        tests = [
            UnimportedTest.from_parent(
                collector, name=name, marker_names=markers, skip_reason=get_skip_reason(report)
            )
            for name, markers in parse_test_markers(collector.path).items()
        ]
        return pytest.CollectReport(report.nodeid, "passed", None, tests)

    def pytest_collection_finish(self, session):
        if not session.config.getoption("collectonly"):
            self.problems = {item.nodeid: "did not run" for item in session.items}

    def pytest_runtest_logreport(self, report):
        if hasattr(report, "wasxfail") and report.skipped:
            self.problems[report.nodeid] = f"failed as expected: {report.wasxfail}"
        elif report.skipped and not self.is_allowed(reason := get_skip_reason(report)):
            self.problems[report.nodeid] = f"was skipped: {reason}"
        elif report.when == "call" or not report.passed:  # pytest reports failures itself
            self.problems.pop(report.nodeid, None)

    def is_allowed(self, skip_reason):
        return any(re.search(pattern, skip_reason) for pattern in self.allowed_skip_patterns)

    def pytest_sessionfinish(self, session):
        if self.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for node_id, problem in self.problems.items():
            terminalreporter.line(f"REQUIRED {node_id} {problem}", red=True)

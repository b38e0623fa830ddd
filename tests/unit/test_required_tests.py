"""The `--require-selected` option, which CI relies on to detect tests that did not run."""

import pytest

PASSING_MODULE = """
    import pytest

    @pytest.mark.selected
    def test_passes():
        pass

    def test_unselected():
        pytest.skip("irrelevant")
"""
PROBLEMS = {
    "skip in the test": (
        "def test_subject(): pytest.skip('no KVM')",
        "was skipped: no KVM",
    ),
    "skip marker": (
        "@pytest.mark.skipif(True, reason='no KVM')\ndef test_subject(): pass",
        "was skipped: no KVM",
    ),
    "skip on import": (
        "pytest.importorskip('absent', reason='no KVM')\n"
        "@pytest.mark.timeout(5)\n@pytest.mark.parametrize('x', [1])\ndef test_subject(x): pass",
        "was skipped: no KVM",
    ),
    "xfail": (
        "@pytest.mark.xfail(reason='broken')\ndef test_subject(): assert False",
        "failed as expected: broken",
    ),
    "early exit": (
        "def test_subject(): pytest.exit('deadline', returncode=0)",
        "did not run",
    ),
}


@pytest.fixture
def run_selected(pytester):
    """Run the tests marked `selected`, of a passing module and of a module with `source`."""
    pytester.makeini("[pytest]\nmarkers = selected\n  other")
    pytester.makepyfile(test_first=PASSING_MODULE)

    def run(source, *options, marker="selected"):
        pytester.makepyfile(
            test_second=f"import pytest\npytestmark = pytest.mark.{marker}\n{source}"
        )
        return pytester.runpytest("-p", "support.required_tests", "-m", "selected", *options)

    return run


@pytest.mark.parametrize(("source", "message"), PROBLEMS.values(), ids=PROBLEMS)
def test_selected_test_that_does_not_pass_fails_the_session(run_selected, source, message):
    assert run_selected(source).ret == pytest.ExitCode.OK
    result = run_selected(source, "--require-selected")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    reported = [line for line in result.outlines if line.startswith("REQUIRED")]
    assert reported == [f"REQUIRED test_second.py::test_subject {message}"]


@pytest.mark.parametrize("case", PROBLEMS)
def test_unselected_test_is_not_required(run_selected, case):
    result = run_selected(PROBLEMS[case][0], "--require-selected", marker="other")
    assert result.ret == pytest.ExitCode.OK
    result.assert_outcomes(passed=1)


def test_function_marker_selects_a_test_of_an_unimported_module(run_selected):
    source = "pytest.importorskip('absent')\n@pytest.mark.selected\ndef test_subject(): pass"
    result = run_selected(source, "--require-selected", marker="other")
    assert result.ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize("case", ["skip in the test", "skip marker", "skip on import"])
@pytest.mark.parametrize(("pattern", "exit_code"), [("no (KVM|GPU)", 0), ("no GPU", 1)])
def test_allow_skip_accepts_only_a_matching_reason(run_selected, case, pattern, exit_code):
    result = run_selected(PROBLEMS[case][0], "--require-selected", "--allow-skip", pattern)
    assert result.ret == exit_code


def test_repeated_run_omits_only_the_tests_that_passed(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.fixture
        def leak():
            yield
            assert False

        def test_passes(): pass
        def test_fails(): assert False
        def test_skips(): pytest.skip("no KVM")
        def test_leaks(leak): pass
    """)
    (path := pytester.path / "passed").touch()
    arguments = "-p", "support.passed_tests", f"--passed-file={path}"
    pytester.runpytest(*arguments).assert_outcomes(passed=2, failed=1, skipped=1, errors=1)
    pytester.runpytest(*arguments).assert_outcomes(
        passed=1, failed=1, skipped=1, errors=1, deselected=1
    )

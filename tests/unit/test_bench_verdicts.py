"""The benchmarks that give a verdict can fail, and peers get their fastest start method."""

import json
from collections import Counter

import pytest

from bench import chaos, soak
from support.helpers import PROJECT_ROOT, get_local_backend, run_script


def run_chaos_benchmark(setup="", **options):
    """Run it in a subprocess, because it forks and checks that process for descriptor leaks."""
    source = f"""
        from bench import chaos
        {setup}
        chaos_config = {{"rate": 0.1, "faults": ["kill"]}}
        options = {options!r} | {{"backend": {get_local_backend()!r}}}
        print(chaos.run(["CartPole-v1"], 2, 4, chaos_config, **options))
    """
    *report, verdict = run_script(source, cwd=PROJECT_ROOT).splitlines()
    return json.loads(verdict.lower()), "\n".join(report)


def test_chaos_passes_with_exact_recovery():
    has_passed, report = run_chaos_benchmark()
    assert has_passed, report


def test_chaos_fails_with_exact_recovery_disabled():
    has_passed, report = run_chaos_benchmark(journal_mb=0)
    assert not has_passed and "declared instead of recovered exactly" in report


def test_chaos_fails_if_its_comparison_detects_nothing():
    setup = "chaos._find_mismatches = lambda actual, expected: chaos.np.zeros(2, bool)"
    has_passed, report = run_chaos_benchmark(setup)
    assert not has_passed and "MISSED" in report


@pytest.mark.parametrize(
    ("counts", "fault_kinds", "failure_count"),
    [
        ({"restarts": 9}, ["kill"], 0),
        ({"restarts": 9, "declared": 1}, ["kill"], 1),
        ({"restarts": 9, "diverged": 1}, ["kill"], 1),
        ({"restarts": 0}, ["kill", "slow"], 1),
        ({"restarts": 0}, ["slow"], 0),
    ],
)
def test_chaos_requires_restarts_that_are_all_exact(counts, fault_kinds, failure_count):
    assert len(chaos.list_failures(Counter(counts), fault_kinds)) == failure_count


def make_samples(drift=None, noise=None, sample_count=40):
    """Return metrics that change by `drift` in the last quarter, and alternate by `noise`."""

    def get_value(name, index):
        change = (drift or {}).get(name, 0) if index >= sample_count * 3 // 4 else 0
        return 1000 * (1 + change) * (1 + (noise or {}).get(name, 0) * (-1) ** index)

    names = ("MiB of PSS", "steps/s", soak.CONTROL_METRIC)
    return [{name: get_value(name, index) for name in names} for index in range(sample_count)]


def test_soak_passes_a_small_drift():
    assert soak.check_drift(make_samples({"steps/s": -0.03}, noise={"steps/s": 0.01}))


@pytest.mark.parametrize("noise", [0, 0.1, 0.5])
@pytest.mark.parametrize("noisy_metric", ["steps/s", soak.CONTROL_METRIC])
@pytest.mark.parametrize("drift", [{"steps/s": -0.08}, {"MiB of PSS": 0.08}])
def test_soak_fails_a_drift_at_any_noise(drift, noisy_metric, noise):
    assert not soak.check_drift(make_samples(drift, {noisy_metric: noise}))


def test_soak_fails_a_slowdown_that_the_control_shares():
    assert not soak.check_drift(make_samples({"steps/s": -0.2, soak.CONTROL_METRIC: -0.2}))


def test_soak_needs_enough_samples_for_its_noise():
    assert not soak.check_drift(make_samples(sample_count=4))
    assert not soak.check_drift(make_samples(noise={"steps/s": 0.2}))
    assert soak.check_drift(make_samples(noise={"steps/s": 0.2}, sample_count=4000))


def test_a_trial_forks_peers_that_use_the_default_start_method():
    source = """
        import io, multiprocessing
        from bench.harness import trial
        trial.run_trial(io.StringIO(), "SyncVectorEnv", "CartPole-v1", 1, 0.01, {})
        print(multiprocessing.get_start_method())
    """
    assert run_script(source, cwd=PROJECT_ROOT) == "fork\n"

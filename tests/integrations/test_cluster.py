"""Runs the tests in `cluster_cases.py` in a private network namespace, for their Ray nodes."""

import pytest

from support.ray_namespace import run_offline

pytestmark = pytest.mark.ray

pytest.importorskip("ray")


@pytest.mark.timeout(1200)
def test_cluster_cases_pass_on_ray_nodes():
    pytest_output = run_offline(
        "-m", "pytest", "-p", "no:cacheprovider", "tests/support/cluster_cases.py"
    )
    assert " passed" in pytest_output
    assert " skipped" not in pytest_output, pytest_output

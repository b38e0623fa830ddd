"""Fixtures for the tests of task envs."""

import pytest

from support.helpers import assert_no_leaks, require_backend
from support.tasks import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each backend that runs task envs. The test must leak nothing."""
    require_backend(request.param)
    with assert_no_leaks():
        yield request.param

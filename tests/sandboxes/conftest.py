"""Fixtures for the tests of the sandbox API."""

import pytest

import agentenv
from support.helpers import START_TIMEOUT, assert_no_leaks, require_backend
from support.tasks import BACKENDS


@pytest.fixture(scope="module", params=BACKENDS)
def pool_options(request):
    """The options of a pool on each backend. The module's pools must leak nothing."""
    require_backend(request.param)
    with assert_no_leaks():
        yield {"backend": request.param, "memory_mb": 256, "start_timeout": START_TIMEOUT}


@pytest.fixture(scope="module")
def pool(pool_options):
    with agentenv.SandboxPool(**pool_options, cwd="/work") as pool:
        yield pool


@pytest.fixture
def sandbox(pool):
    with pool.create() as sandbox:
        yield sandbox

import os

import hypothesis
import pytest

pytest_plugins = ["pytester", "support.passed_tests", "support.required_tests"]
pytest.register_assert_rewrite("support.helpers", "support.tasks")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Scale the default timeout of a test, unless the command line or the environment sets one."""
    from support.helpers import TIMEOUT_SCALE  # Imported after `register_assert_rewrite`.

    if config.option.timeout is None and "PYTEST_TIMEOUT" not in os.environ:
        config.option.timeout = float(config.getini("timeout")) * TIMEOUT_SCALE


@pytest.fixture(scope="session", autouse=True)
def private_state_directory(tmp_path_factory):
    """Redirect the default run directory and the image store to directories for the tests."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    image_directory = os.environ.get("AGENTENV_TEST_IMAGES") or tmp_path_factory.mktemp(".Images")
    os.environ["AGENTENV_IMAGES"] = str(image_directory)

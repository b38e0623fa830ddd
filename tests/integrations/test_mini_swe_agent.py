"""The mini-swe-agent environment, in that package's agent loop with its deterministic model."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.harnesses import import_harness, run_guide_example
from support.helpers import assert_no_leaks, kill_process, require_backend
from support.tasks import BACKENDS, require_debian_image

import_harness("minisweagent")

from minisweagent.agents.default import DefaultAgent  # noqa: E402
from minisweagent.config import get_config_from_spec  # noqa: E402
from minisweagent.environments import get_environment  # noqa: E402
from minisweagent.models.test_models import DeterministicModel, make_output  # noqa: E402

from agentenv import errors  # noqa: E402

pytestmark = pytest.mark.harnesses


@pytest.fixture(params=BACKENDS)
def create_environment(request):
    """A factory of environments, with the settings of mini-swe-agent's SWE-bench config."""
    require_backend(request.param)
    config = get_config_from_spec("swebench.yaml")["environment"] | {
        "environment_class": "agentenv.mini_swe_agent.Environment",
        "image": require_debian_image(),
        "backend": request.param,
    }
    environments = []

    def create(**overrides):
        environments.append(environment := get_environment(config | overrides))
        return environment

    with assert_no_leaks():
        yield create
        while environments:
            environments.pop().cleanup()
        gc.collect()


def test_agents_run_concurrently_on_one_pool(create_environment, tmp_path):
    def run_agent(name):
        commands = [
            f"echo {name} >>answer; pwd; echo $PAGER >&2; echo last; exit 3",
            "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat answer",
        ]
        outputs = [make_output("", [{"command": command}], cost=0) for command in commands]
        agent = DefaultAgent(
            DeterministicModel(outputs=outputs),
            create_environment(),
            system_template="{{system}} {{cwd}}",
            instance_template="{{task}}",
            output_path=tmp_path / name,
        )
        return agent.run("Write your name.")

    create_environment()
    child_count = len(psutil.Process().children())
    with ThreadPoolExecutor() as executor:
        results = list(executor.map(run_agent, "abc"))
    assert results == [{"exit_status": "Submitted", "submission": f"{name}\n"} for name in "abc"]
    assert len(psutil.Process().children()) == child_count
    trajectory = json.loads((tmp_path / "a").read_text())
    assert trajectory["messages"][0]["content"] == "Linux /testbed"
    expected = "<returncode>3</returncode>\n<output>\n/testbed\ncat\nlast\n</output>"
    assert trajectory["messages"][3]["content"] == expected
    assert trajectory["info"]["config"]["environment_type"] == "agentenv.mini_swe_agent.Environment"


def test_agent_sees_its_own_failures_but_not_a_lost_guest(create_environment, monkeypatch):
    monkeypatch.setenv("FORWARDED", "value")
    environment = create_environment(forward_env=["FORWARDED", "UNSET"])
    output = environment.execute({"command": "echo $FORWARDED; sleep 500"}, timeout=2)
    assert (output["output"], output["returncode"]) == ("value\n", -1)
    assert "timed out after 2 seconds" in output["exception_info"]
    for command, cwd in (("true", "/missing"), ("echo \0", ""), ("x" * 200_000, "")):
        assert environment.execute({"command": command}, cwd)["returncode"] == -1
    kill_process(environment.sandbox.host_pid)
    for _ in range(2):
        with pytest.raises(errors.ProcessLostError):
            environment.execute({"command": "true"})


def test_guide_example_runs():
    require_backend("sandbox")
    require_debian_image()
    command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    model = DeterministicModel(outputs=[make_output("", [{"command": command}])])
    config = {"system_template": "", "instance_template": "{{task}}"}
    names = run_guide_example("agentenv.mini_swe_agent", model=model, agent_config=config)
    assert model.current_index == 0 and names.pop("environment").sandbox.is_closed


def test_docker_option_is_refused_by_name(create_environment):
    with pytest.raises(ValueError, match="run_args"):
        create_environment(run_args=["--privileged"])

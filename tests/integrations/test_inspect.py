"""The Inspect provider, under Inspect's own self-check and in evals with its mock model."""

import subprocess
import sys
from contextlib import suppress

import anyio.from_thread
import pytest

from support.harnesses import call_offline, import_harness, run_guide_example
from support.helpers import assert_no_leaks, kill_process, require_backend
from support.tasks import BACKENDS, DEBIAN_IMAGE, require_debian_image, require_programs

inspect_ai = import_harness("inspect_ai")

from inspect_ai.dataset import Sample  # noqa: E402
from inspect_ai.log import read_eval_log  # noqa: E402
from inspect_ai.model import ModelOutput, ModelUsage, get_model  # noqa: E402
from inspect_ai.scorer import includes  # noqa: E402
from inspect_ai.solver import generate, solver, use_tools  # noqa: E402
from inspect_ai.tool import bash  # noqa: E402
from inspect_ai.util import (  # noqa: E402
    ComposeConfig,
    ComposeService,
    SandboxEnvironmentSpec,
    sandbox,
)
from inspect_ai.util._sandbox import self_check  # noqa: E402

from agentenv.errors import ProcessLostError  # noqa: E402
from agentenv.inspect import AgentEnvSandboxEnvironment, SandboxConfig  # noqa: E402

pytestmark = pytest.mark.harnesses

# Three checks expect a PermissionError, which root never gets.
DOCKERFILE = f"""
FROM {DEBIAN_IMAGE}
RUN useradd --create-home agent
USER agent
WORKDIR /home/agent
"""
COMPOSE_FILE = f"""
services:
  other: {{image: "{DEBIAN_IMAGE}", command: sleep infinity, environment: {{ROLE: other}}}}
  default:
    image: {DEBIAN_IMAGE}
    command: sleep infinity
    environment: {{ROLE: "${{SAMPLE_METADATA_ROLE}}"}}
"""


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    require_backend(request.param)
    require_debian_image()
    return request.param


class TestSelfCheck:
    @pytest.fixture(scope="class")
    @staticmethod
    def run_check(backend, tmp_path_factory):
        require_programs("buildah")
        dockerfile = tmp_path_factory.mktemp("inspect") / "Dockerfile"
        dockerfile.write_text(DOCKERFILE)
        config = SandboxConfig(image=str(dockerfile), backend=backend)
        provider = AgentEnvSandboxEnvironment
        # The evals below cover asyncio, Inspect's other event loop.
        with assert_no_leaks(), anyio.from_thread.start_blocking_portal("trio") as portal:
            environments = portal.call(provider.sample_init, "check", config, {})
            yield lambda check: portal.call(check, environments["default"])
            portal.call(provider.sample_cleanup, "check", config, environments, False)

    @pytest.mark.parametrize("name", self_check.__all__)
    def test_provider_passes_check(self, run_check, name):
        run_check(getattr(self_check, name))


def test_inspect_finds_the_provider_by_its_entry_point():
    source = (
        "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv\n"
        "print(registry_find_sandboxenv('agentenv').__module__)"
    )
    assert subprocess.check_output([sys.executable, "-c", source]) == b"agentenv.inspect\n"


def test_guide_example_runs():
    names = run_guide_example("agentenv.inspect", dataset=[Sample("")], solver=generate())
    assert names["config"].get_create_options()["allowed_domains"] == ["example.org"]


def generate_output(messages, tools, tool_choice, config):
    """Run the prompt as a command, then answer with the command's output."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mock", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mock", "bash", {"command": messages[-1].text})
    output.usage = ModelUsage()  # Without it, Inspect downloads a tokenizer.
    return output


@pytest.fixture
def run_eval(tmp_path, monkeypatch):
    require_programs("ip")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def run(samples, config, *solvers):
        task = inspect_ai.Task(
            samples,
            solver=[*solvers, use_tools(bash()), generate()],
            scorer=includes(),
            sandbox=SandboxEnvironmentSpec("agentenv", config),
        )
        model = get_model("mockllm/model", custom_outputs=generate_output)
        options = {"log_dir": str(tmp_path), "display": "none", "fail_on_error": False}
        [log] = call_offline(lambda: inspect_ai.eval(task, model, **options))
        return read_eval_log(log.location)

    return run


def get_scores(log):
    return [sample.error or sample.scores["includes"].value for sample in log.samples]


def test_eval_gives_each_sample_its_own_sandbox(backend, run_eval):
    samples = [
        Sample("cat /input/* /setup", target=f"{index}-set", files={f"/input/{index}": str(index)})
        for index in range(3)
    ]
    for sample in samples:
        sample.setup = "printf -- -set >>/setup"
    config = SandboxConfig(image=DEBIAN_IMAGE, backend=backend, memory_mb=300)
    log = run_eval(samples, config)
    assert get_scores(log) == ["C"] * 3
    assert [sample.output.completion for sample in log.samples] == ["0-set", "1-set", "2-set"]
    assert log.eval.sandbox.config == config


def test_compose_services_are_named_sandboxes(backend, run_eval, tmp_path):
    @solver
    def copy_role():
        async def solve(state, generate):
            result = await sandbox("other").exec(["printenv", "ROLE"])
            await sandbox().write_file("/role", result.stdout)
            return state

        return solve

    (path := tmp_path / "compose.yaml").write_text(COMPOSE_FILE)
    sample = Sample("echo $ROLE $(</role)", target="mine other", metadata={"role": "mine"})
    config = SandboxConfig(image=str(path), backend=backend)
    assert get_scores(run_eval([sample], config, copy_role())) == ["C"]


def test_sample_selects_an_image_or_a_compose_config(run_eval):
    require_backend("sandbox")
    service = ComposeService(
        image=require_debian_image(), command="sleep infinity", working_dir="/var/log"
    )
    compose_spec = SandboxEnvironmentSpec("agentenv", ComposeConfig(services={"default": service}))
    samples = [
        Sample("pwd", target="/var/log", sandbox=compose_spec),
        Sample("cat /etc/os-release", target="bookworm", sandbox=("agentenv", DEBIAN_IMAGE)),
    ]
    assert get_scores(run_eval(samples, None)) == ["C", "C"]


def test_lost_guest_is_a_sample_error_and_not_a_score(backend, run_eval):
    @solver
    def kill_guest():
        async def solve(state, generate):
            kill_process(sandbox().as_type(AgentEnvSandboxEnvironment).sandbox.host_pid)
            with suppress(ProcessLostError):  # This call may be in flight when the guest dies.
                await sandbox().exec(["true"])
            with pytest.raises(ProcessLostError):
                await sandbox().read_file("/missing")
            return state

        return solve

    config = SandboxConfig(image=DEBIAN_IMAGE, backend=backend)
    [sample] = run_eval([Sample("true", target="x")], config, kill_guest()).samples
    assert "ProcessLostError" in sample.error.message and not sample.scores

"""TRL's real asynchronous rollout worker, in its spawned process, with a mock inference server."""

import itertools
import json
import pickle
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentenv.trl import EnvironmentFactory
from support.helpers import require_backend
from support.language_model import save_tiny_model
from support.tasks import write_task

pytestmark = pytest.mark.trainers
trl = pytest.importorskip("trl")
pytest.importorskip("aiohttp")

import datasets  # noqa: E402
import transformers  # noqa: E402
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker  # noqa: E402

# A group's three rollouts win, lose, and leave the grader without a reward, which is a fault.
COMMANDS = ["echo 1 > /tmp/reward", "echo 0 > /tmp/reward", "true"]
GRADER = "cp /tmp/reward /logs/verifier/reward.txt"


def compute_bonus(completions, **columns):
    return [5.0] * len(completions)


@pytest.fixture
def tokenizer(tmp_path):
    return transformers.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path / "model"))


@pytest.fixture
def server_url(tokenizer):
    """Serve vLLM's `/v1/completions`: one `bash` call in the first turn, and then no call."""
    commands_by_prompt = defaultdict(lambda: itertools.cycle(COMMANDS))
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with lock:
                prompt, text = tokenizer.decode(request["prompt"]), ""
                if "<tool_response>" not in prompt:
                    arguments = {"command": next(commands_by_prompt[prompt])}
                    call = json.dumps({"name": "bash", "arguments": arguments})
                    text = f"<tool_call>\n{call}\n</tool_call>"
                token_ids = tokenizer.encode(text + tokenizer.eos_token)
            choice = {"token_ids": token_ids, "logprobs": {"token_logprobs": [0] * len(token_ids)}}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_factory_pickles_while_its_guests_run(tmp_path):
    require_backend("sandbox")
    config = {"task": write_task(tmp_path / "task", GRADER)}
    with EnvironmentFactory("Shell-v0", backend="sandbox", config=config) as factory:
        instruction = factory().reset()
        with pickle.loads(pickle.dumps(factory)) as copy:
            assert copy().reset() == instruction


@pytest.mark.timeout(600)
def test_each_group_has_its_own_task_and_a_fault_is_unscored(tmp_path, tokenizer, server_url):
    require_backend("sandbox")
    for name in "abcde":
        write_task(tmp_path / "tasks" / name, GRADER, instruction=name)
    config = trl.AsyncGRPOConfig(
        tmp_path,
        vllm_server_base_url=server_url,
        num_generations=3,
        max_concurrent_rollouts=2,  # Fewer than a group, so a group reuses an environment.
        score_centering=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    options = {"backend": "sandbox", "config": {"task": tmp_path / "tasks"}, "seed": 1}
    samples_by_group = defaultdict(list)
    with EnvironmentFactory("Shell-v0", **options) as factory:
        worker = AsyncRolloutWorker(
            config,
            model_name="mock",
            dataset=datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}] * 2),
            reward_funcs=[compute_bonus],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
            environment_factory=factory,
        )
        try:
            worker.start()
            while any(len(samples_by_group[group_id]) < 3 for group_id in range(3)):
                sample = worker.rollout_buffer.get(timeout=60)
                samples_by_group[sample.group_id].append(sample)
        finally:
            worker.stop()
    for group_id, task_name in enumerate("bcd"):  # The third group is in the second epoch.
        samples = samples_by_group[group_id]
        assert {sample.prompt[-1]["content"] for sample in samples} == {task_name}
        advantages = {
            sample.completion[0]["tool_calls"][0]["function"]["arguments"][
                "command"
            ]: sample.advantage
            for sample in samples
        }
        assert [advantages[command] for command in COMMANDS] == pytest.approx([1, -1, 0])

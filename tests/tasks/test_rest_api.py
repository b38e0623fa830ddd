"""Tests of RestAPI-v0 with the warehouse example and with a faulty service."""

import json

import pytest

import agentenv
from support.helpers import assert_no_leaks, kill_process, require_backend
from support.tasks import SCENARIOS_DIRECTORY, require_programs

pytestmark = pytest.mark.oldest_gymnasium

SOLUTIONS = {
    "restock": ['POST /items/2/restock {"units": 6}', 'post /items/3/restock\n\n{"units": 3}'],
    "fulfil": [
        {"method": "POST", "path": "/orders", "json": {"item": 3, "units": 12}},
        'POST /items/3/restock HTTP/1.1\r\nAccept: */*\r\n\r\n{"units": 5}',
        "POST /orders/4/ship",
    ],
    "discontinue": ["DELETE /orders/1", "DELETE /orders/3", "DELETE /items/4"],
}
FAULTY_SERVICE = """
import os, time
from http.server import *
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if self.path == "/exit": os._exit(1)
        if self.path == "/garbage": return self.wfile.write(b"nonsense\\r\\n")
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("X-Path", self.path)
        self.end_headers()
        while self.path == "/drip":
            self.wfile.write(b"1\\r\\nx\\r\\n"); time.sleep(0.05)
        if self.command == "GET":
            self.wfile.write(b"100000\\r\\n" + b"x" * 0x100000 + b"\\r\\n0\\r\\n\\r\\n")
    do_HEAD = do_GET
ThreadingHTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.fixture(scope="module", autouse=True)
def require_dependencies():
    require_backend("sandbox")
    require_programs("/usr/bin/python3", "curl")


@pytest.fixture(scope="module")
def warehouse():
    with (
        assert_no_leaks(),
        agentenv.make(SCENARIOS_DIRECTORY / "rest_api.toml", backend="sandbox") as env,
    ):
        yield env


def make_rest_env(**config):
    return agentenv.make("RestAPI-v0", backend="sandbox", config=config)


@pytest.mark.parametrize("task", SOLUTIONS)
def test_reward_is_1_for_solution_and_0_without_its_last_step(warehouse, task):
    for actions, reward in ((SOLUTIONS[task], 1), (SOLUTIONS[task][:-1], 0)):
        assert "GET /" in warehouse.reset(options={"task": task})[0]["body"]
        assert [warehouse.step(action)[0]["status"] for action in actions] == [200] * len(actions)
        assert warehouse.step("submit")[1:3] == (reward, True)


def test_database_is_restored_after_kill_and_in_fork(warehouse):
    warehouse.reset(seed=0)
    warehouse.step("DELETE /orders/1")
    kill_process(warehouse.status().pid)
    observation, *_, info = warehouse.step("GET /orders")
    assert [order["id"] for order in json.loads(observation["body"])] == [2, 3] and not info
    assert "content-type: application/json" in observation["headers"].split("\n")
    with warehouse.fork(2) as forks:
        observations, *_ = forks.step(["DELETE /orders/1", "DELETE /orders/2"])
        assert observations["status"].tolist() == [404, 200]


def test_request_errors_are_reported_in_observation(tmp_path):
    (tmp_path / "service.py").write_text(FAULTY_SERVICE)
    config = {
        "files": tmp_path,
        "request_timeout": 0.5,
        "grader": "curl -sI localhost:$PORT >&2 && echo 0",
    }
    with make_rest_env(service="exec python3 service.py", **config) as env:
        env.reset()
        observation = env.step("GET /größe")[0]
        assert "bytes cut" in observation["body"] and "/gr%C3%B6%C3%9Fe" in observation["headers"]
        assert env.step("HEAD /")[0]["status"] == 200
        for action, expected in {
            "fetch the thing": "expected `METHOD /path`",
            "GET http://other.test/": "expected `METHOD /path`",
            "GET /drip": "request_timeout",
            "GET /garbage": "not an HTTP response",
            "GET /exit": "did not answer",
            "GET /": "did not answer",  # Refused, or reset if the service is still exiting.
        }.items():
            observation, *_, info = env.step(action)
            assert observation["status"] == 0 and expected in observation["body"] and not info
        assert "after the agent's actions" in env.step("submit")[-1]["failure_reason"]


def test_service_start_failure_raises_with_its_output():
    with (
        make_rest_env(service="echo no database; exit 3", grader="echo 1") as env,
        pytest.raises(agentenv.EnvError, match=r"(?s)exited with status 3.*no database"),
    ):
        env.reset()


def test_invalid_config_is_rejected():
    with pytest.raises(agentenv.ScenarioError, match="either a grader"):
        make_rest_env(service="true")
    with pytest.raises(agentenv.ScenarioError, match=r"config\.sevrice.*Did you mean 'service'"):
        make_rest_env(sevrice="true", grader="true")

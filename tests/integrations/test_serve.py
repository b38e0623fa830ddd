"""`agentenv serve` in a subprocess, tested with the `openenv` package's client."""

import base64
import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import gymnasium
import psutil
import pytest
from PIL import Image

from support.envs import EnvAction
from support.helpers import (
    PROJECT_ROOT,
    assert_no_leaks,
    get_local_backend,
    require_backend,
    wait_until,
)
from support.tasks import SCENARIOS_DIRECTORY, format_reward_script, require_programs, write_task

pytest.importorskip("uvicorn")
openenv = pytest.importorskip("openenv.core")
jsonschema = pytest.importorskip("jsonschema")

from openenv.core.env_server import types  # noqa: E402
from openenv.core.env_server.mcp_types import JsonRpcResponse  # noqa: E402
from websockets.exceptions import ConnectionClosed, InvalidStatus  # noqa: E402
from websockets.sync.client import connect  # noqa: E402

from agentenv.serving.connection_limit import SPARE_CONNECTIONS  # noqa: E402

pytestmark = pytest.mark.trainers

TOKEN = "a-token-for-the-tests"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
SERVE_COMMAND = [sys.executable, "-m", "agentenv", "serve"]


def build_env_vars(**overrides):
    inherited = {name: value for name, value in os.environ.items() if name != "AGENTENV_TOKEN"}
    return inherited | {"PYTHONPATH": str(PROJECT_ROOT / "tests")} | overrides


def write_scenario(directory, env, extra_keys=""):
    path = directory / "served.toml"
    path.write_text(f'[[environments]]\nid = "served"\nenv = "{env}"\n{extra_keys}\n')
    return path


class ServerProcess(subprocess.Popen):
    def create_client(self):
        return openenv.GenericEnvClient(self.url, headers=AUTH_HEADERS).sync()

    def open_websocket(self, path="/ws", headers=AUTH_HEADERS, **options):
        url = f"ws{self.url.removeprefix('http')}{path}"
        return connect(url, additional_headers=headers, proxy=None, **options)

    def get_json(self, path, headers=AUTH_HEADERS, body=None):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            result = response.status, json.load(response)
        connection.close()
        return result

    def find_sleep_processes(self):
        processes = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.cmdline() == ["sleep", "500"]:
                    processes.append(process)
        return processes


@contextmanager
def run_server(path, *arguments, token=TOKEN):
    argv = [
        *SERVE_COMMAND,
        path,
        "--port=0",
        f"--backend={get_local_backend()}",
        "--json",
        *arguments,
    ]
    env_vars = build_env_vars(AGENTENV_TOKEN=token) if token else build_env_vars()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ServerProcess(argv, env=env_vars, text=True, start_new_session=True, **pipes) as server:
        try:
            server.summary = json.loads(server.stdout.readline())
            server.url = server.summary["url"]
            yield server
        finally:
            server.terminate()
            remaining_output, server.log = server.communicate()
    assert (server.returncode, remaining_output) == (0, ""), server.log
    assert "ASGI" not in server.log
    assert (token or server.summary["token"] or TOKEN) not in server.log


def send_message(connection, message):
    connection.send(message if isinstance(message, str | bytes) else json.dumps(message))
    return json.loads(connection.recv(30), parse_constant=pytest.fail)


def parse_error(reply):
    data = types.WSErrorResponse(**reply).data
    return types.WSErrorCode(data["code"]).value, data["message"]


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    path = write_scenario(tmp_path_factory.mktemp("served"), "CartPole-v1", "count = 2")
    with run_server(path, "--max-message-mb=1") as server:
        yield server


@pytest.fixture
def shell_scenario(tmp_path):
    require_backend("sandbox")
    for name in ("one", "two"):
        write_task(
            tmp_path / "tasks" / name,
            format_reward_script(f"test -e /tmp/{name}"),
            instruction=name,
        )
    return write_scenario(tmp_path, "Shell-v0", 'config = { task = "tasks" }')


def test_episode_matches_gymnasium_and_the_schemas(cartpole):
    schemas = types.SchemaResponse(**cartpole.get_json("/schema")[1])
    reference = gymnasium.make("CartPole-v1")
    with cartpole.create_client() as env:
        result = env.reset(seed=3, episode_id="mine", low=0.1, high=0.11)
        observation, _ = reference.reset(seed=3, options={"low": 0.1, "high": 0.11})
        assert (result.observation, result.reward) == ({"value": observation.tolist()}, None)
        step_count = 0
        while not result.done:
            jsonschema.validate(action := {"value": step_count % 2}, schemas.action)
            result = env.step(action | {"metadata": {}})
            observation, reward, terminated, truncated, _ = reference.step(step_count % 2)
            assert (result.observation, result.reward) == ({"value": observation.tolist()}, reward)
            assert result.metadata == {"terminated": terminated, "truncated": truncated}
            jsonschema.validate(result.observation, schemas.observation)
            step_count += 1
        assert env.state() == {"episode_id": "mine", "step_count": step_count, "done": True}
        jsonschema.validate(types.State(**env.state()).model_dump(), schemas.state)
        with pytest.raises(RuntimeError, match="the episode has ended"):
            env.step({"value": 0})
    assert types.EnvironmentMetadata(**cartpole.get_json("/metadata")[1]).name == "served"


def test_server_passes_openenv_validation(cartpole):
    url = cartpole.url.replace("//", f"//:{TOKEN}@")
    argv = [sys.executable, "-m", "openenv.cli", "validate", "--json", "--url", url]
    result = subprocess.run(argv, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert (report["summary"]["failed_criteria"], result.returncode) == ([], 0)
    assert (report["standard_profile"], report["mode"]) == ("openenv-http/1.x", "production")
    for path, operations in cartpole.get_json("/openapi.json")[1]["paths"].items():
        assert cartpole.get_json(path, body="{}" if "post" in operations else None)[0] == 200


@pytest.mark.parametrize(
    ("body", "request_id", "code"),
    [
        ("{", None, -32700),
        ("[]", None, -32600),
        ('{"jsonrpc": "2.0", "id": {}, "method": "tools/list"}', None, -32600),
        ('{"jsonrpc": "2.0", "id": 7, "method": "tools/list"}', 7, -32601),
    ],
)
def test_mcp_request_gets_a_json_rpc_error(cartpole, body, request_id, code):
    response = JsonRpcResponse(**cartpole.get_json("/mcp", body=body)[1])
    assert (response.id, response.error.code) == (request_id, code)
    assert cartpole.get_json("/mcp", headers={}, body=body)[0] == 401


def test_unseeded_sessions_run_different_episodes(cartpole):
    initial_observations = set()
    for _ in range(5):
        with cartpole.create_client() as env:
            initial_observations |= {tuple(env.reset().observation["value"]) for _ in range(2)}
    assert len(initial_observations) == 10


@pytest.mark.parametrize(
    ("message", "code", "expected_text"),
    [
        ("{", "INVALID_JSON", "line 1"),
        (b"\xff", "INVALID_JSON", "line 1"),
        ("[" * 100_000, "INVALID_JSON", "recursion"),
        ('{"type": "step", "data": {"value": NaN}}', "INVALID_JSON", "line 1"),
        ([], "VALIDATION_ERROR", "an object"),
        ({"type": "mcp"}, "UNKNOWN_TYPE", "'mcp'"),
        ({"type": "step", "data": 1}, "VALIDATION_ERROR", "an object"),
        ({"type": "step", "data": {"value": 2}}, "VALIDATION_ERROR", "less than or equal to 1"),
        ({"type": "step", "data": {"value": 0.5}}, "VALIDATION_ERROR", "integer"),
        ({"type": "step", "data": {"push": 1}}, "VALIDATION_ERROR", "value: Field required"),
        ({"type": "reset", "data": {"seed": -1}}, "VALIDATION_ERROR", "seed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_message_is_rejected_and_the_episode_continues(
    cartpole, message, code, expected_text
):
    with cartpole.open_websocket() as connection:
        send_message(connection, {"type": "reset"})
        actual_code, error_message = parse_error(send_message(connection, message))
        assert actual_code == code and expected_text in error_message
        assert (
            send_message(connection, {"type": "step", "data": {"value": 0}})["data"]["reward"] == 1
        )


def test_session_count_and_message_size_are_limited(cartpole):
    with cartpole.create_client() as first, cartpole.open_websocket() as second:
        first.reset()
        send_message(second, {"type": "state"})
        with (
            cartpole.create_client() as third,
            pytest.raises(RuntimeError, match="CAPACITY_REACHED"),
        ):
            third.reset()
        with pytest.raises(ConnectionClosed):
            send_message(second, {"type": "state", "padding": "x" * 2**20})
        with cartpole.create_client() as third:
            assert not third.reset().done
    with cartpole.open_websocket("/ws?session_id=1") as connection:
        assert parse_error(json.loads(connection.recv(30)))[0] == "SESSION_ERROR"


def test_idle_connections_are_evicted_without_affecting_sessions(cartpole):
    address = ("127.0.0.1", int(cartpole.url.rpartition(":")[2]))
    with cartpole.open_websocket() as session, ExitStack() as stack:
        send_message(session, {"type": "reset"})
        oldest, *_, newest = (
            stack.enter_context(socket.create_connection(address, timeout=30))
            for _ in range(SPARE_CONNECTIONS + 3)
        )
        with suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
        assert send_message(session, {"type": "step", "data": {"value": 0}})["data"]["reward"] == 1
        with cartpole.create_client() as env:
            assert not env.reset().done
        newest.sendall(b"GET /health HTTP/1.1\r\nPadding: " + b"x" * 20_000)
        assert newest.recv(12) == b"HTTP/1.1 400"


def test_server_listens_on_loopback_and_requires_its_token(cartpole):
    listening = [
        connection.laddr.ip
        for connection in psutil.Process(cartpole.pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] and cartpole.summary["token"] is None
    assert types.HealthResponse(**cartpole.get_json("/health", {})[1]).status == "healthy"
    for authorization in (
        "",
        "Bearer",
        f"Bearer {TOKEN}x",
        "Bearer é",
        "Basic é",
        f"Other {TOKEN}",
    ):
        assert cartpole.get_json("/schema", {"Authorization": authorization})[0] == 401
    with pytest.raises(ConnectionError, match="401"):
        openenv.GenericEnvClient(cartpole.url).sync().connect()
    with openenv.GenericEnvClient(cartpole.url.replace("//", f"//:{TOKEN}@")).sync() as env:
        assert not env.reset().done


def test_example_client_works_with_a_generated_token():
    with run_server(
        SCENARIOS_DIRECTORY / "gridworld.toml", "--id=small", "--sessions=4", token=None
    ) as server:
        assert server.get_json("/schema")[0] == 401
        output = subprocess.check_output(
            [sys.executable, PROJECT_ROOT / "examples/openenv_client.py", server.url],
            env=build_env_vars(AGENTENV_TOKEN=server.summary["token"]),
            text=True,
        )
    assert output.count("steps, success: ") == 4


def test_browser_requests_are_rejected_with_no_token(tmp_path):
    with run_server(write_scenario(tmp_path, "CartPole-v1"), "--no-token") as server:
        assert server.get_json("/schema", {})[0] == 200
        assert server.get_json("/schema", {"Host": "rebound.test"})[0] == 403
        with pytest.raises(InvalidStatus, match="403"):
            server.open_websocket(headers={}, origin="http://page.test").__enter__()
        with openenv.GenericEnvClient(server.url).sync() as env:
            assert not env.reset().done


def test_envs_own_fault_key_keeps_its_reward_and_a_vector_reward_is_summed(tmp_path):
    backend = f'backend = "{get_local_backend()}"'
    path = write_scenario(tmp_path, "support.outcome_envs:VectorRewardEnv", backend)
    with run_server(path) as server, server.create_client() as env:
        env.reset()
        assert env.step({"value": 0}).reward == 3


def test_fault_has_no_reward_and_no_state_leaks_between_sessions(tmp_path):
    (tmp_path / "stateful.py").write_text(
        "import os, gymnasium, support.envs\n"
        "class StatefulEnv(support.envs.ControlledEnv):\n"
        "    resets = 0\n"
        "    def reset(self, **kwargs):\n"
        "        StatefulEnv.resets += 1\n"
        "        info = {'resets': StatefulEnv.resets, 'file': os.path.exists('/tmp/marker')}\n"
        "        open('/tmp/marker', 'w').close()\n"
        "        return super().reset(**kwargs)[0], info | {'limit': float('-inf')}\n"
        "gymnasium.register('Stateful-v0', 'stateful:StatefulEnv')\n"
    )
    require_backend("sandbox")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    path = write_scenario(tmp_path, "stateful:Stateful-v0")
    with run_server(
        path, f"--token-file={tmp_path}/token", token="not-the-one-in-the-file"
    ) as server:
        for action in (EnvAction.NOOP, EnvAction.RAISE, EnvAction.EXIT, EnvAction.NOOP):
            with server.create_client() as env:
                with pytest.raises(RuntimeError, match="this session is new"):
                    env.step({"value": 0})
                assert env.reset().metadata == {"resets": 1, "file": False, "limit": "-Infinity"}
                assert env.reset().metadata == {"resets": 2, "file": True, "limit": "-Infinity"}
                result = env.step({"value": action})
                if action is not EnvAction.NOOP:
                    assert (result.reward, result.done) == (None, True)
                    assert result.metadata["truncated"] and result.metadata["fault"]
                    env.reset()
                    assert env.step({"value": 0}).reward == 1
                with pytest.raises(RuntimeError, match=r"(?s)failed to reset.*EXECUTION_ERROR"):
                    env.reset(action=EnvAction.RAISE)


def test_shell_task_is_selected_and_graded(shell_scenario):
    with run_server(shell_scenario) as server, server.create_client() as env:
        assert env.reset(task="two").observation == {"exit_code": 0, "output": "two"}
        with pytest.raises(RuntimeError, match=r"Did you mean 'two'.*VALIDATION_ERROR"):
            env.reset(task="twoo")
        with pytest.raises(RuntimeError, match=r"got 'level'.*VALIDATION_ERROR"):
            env.reset(level=1)
        with pytest.raises(RuntimeError, match=r"string.*VALIDATION_ERROR"):
            env.step({"value": ["ls"]})
        output = env.step({"value": r"touch /tmp/two; printf '\xff\0é'"}).observation["output"]
        assert output == "\ufffd\0é"
        result = env.step({"value": "submit"})
        assert (result.reward, result.done, result.metadata["success"]) == (1, True, True)


def test_broken_task_stays_excluded_in_later_sessions(tmp_path):
    require_backend("sandbox")
    write_task(tmp_path / "tasks/broken", "true")
    write_task(tmp_path / "tasks/valid", format_reward_script("true"))
    path = write_scenario(tmp_path, "Shell-v0", 'config = { task = "tasks" }\nmax_restarts = 2')
    with run_server(path) as server:
        for task, reward in (("broken", None), ("broken", None), ("valid", 1), ("valid", 1)):
            with server.create_client() as env:
                assert env.reset(seed=0).metadata == {"task": task}
                assert env.step({"value": "submit"}).reward == reward


def test_shell_action_takes_a_timeout(shell_scenario):
    with run_server(shell_scenario) as server, server.create_client() as env:
        assert server.get_json("/schema")[1]["action"]["required"] == ["value"]
        env.reset()
        with pytest.raises(RuntimeError, match="timeout: Input should be greater than 0"):
            env.step({"value": "true", "timeout": 0})
        observation = env.step({"value": "sleep 1000", "timeout": 0.1}).observation
        assert observation["exit_code"] == 124 and "0.1 s (timeout)" in observation["output"]


def test_guest_is_replaced_however_the_session_ends(shell_scenario):
    def send_close(connection):
        connection.send('{"type": "close"}')

    def drop_connection(connection):
        connection.socket.shutdown(socket.SHUT_RDWR)

    def disconnect_during_step(connection):
        connection.send('{"type": "step", "data": {"value": "sleep 1000", "timeout": 2000}}')
        connection.send('{"type": "state"}')
        drop_connection(connection)

    def let_lease_expire(connection):
        code, error_message = parse_error(json.loads(connection.recv(30)))
        assert code == "SESSION_ERROR" and "lease" in error_message

    def run_command(connection, command):
        return send_message(connection, {"type": "step", "data": {"value": command}})["data"][
            "observation"
        ]

    with run_server(shell_scenario, "--lease=1.5") as server:
        for end_session in (
            send_close,
            drop_connection,
            disconnect_during_step,
            let_lease_expire,
            send_close,
        ):
            with server.open_websocket() as connection:
                assert send_message(connection, {"type": "state"})["data"]["episode_id"] is None
                send_message(connection, {"type": "reset"})
                assert run_command(connection, "cat /tmp/secret")["exit_code"] == 1
                run_command(connection, "echo it >/tmp/secret; nohup sleep 500 &")
                if end_session is let_lease_expire:  # A step's duration does not count.
                    assert run_command(connection, "sleep 2")["exit_code"] == 0
                wait_until(server.find_sleep_processes)
                end_session(connection)
                wait_until(lambda: not server.find_sleep_processes())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_a_step_leaks_nothing(shell_scenario, signal_number):
    with (
        assert_no_leaks(),
        run_server(shell_scenario) as server,
        server.open_websocket() as connection,
    ):
        send_message(connection, {"type": "reset"})
        connection.send('{"type": "step", "data": {"value": "sleep 500"}}')
        wait_until(server.find_sleep_processes)
        descendants = psutil.Process(server.pid).children(recursive=True)
        os.killpg(server.pid, signal_number)  # A terminal signals the process group.
        server.wait(30)
        assert not psutil.wait_procs(descendants, 5)[1]
    assert "Traceback" not in server.log


def test_browser_screenshot_is_a_png():
    require_backend("sandbox")
    require_programs("chromium-headless-shell")
    with (
        run_server(SCENARIOS_DIRECTORY / "login.toml", "--sessions=1") as server,
        server.create_client() as env,
    ):
        env.reset()
        observation = env.step({"value": "type 1 demo"}).observation
        jsonschema.validate(observation, server.get_json("/schema")[1]["observation"])
    image = Image.open(io.BytesIO(base64.b64decode(observation["screenshot"])))
    assert (image.format, image.size) == ("PNG", (480, 360)) and "demo" in observation["text"]


def test_api_task_accepts_requests():
    require_backend("sandbox")
    with (
        run_server(SCENARIOS_DIRECTORY / "rest_api.toml", "--sessions=1") as server,
        server.create_client() as env,
    ):
        assert "exactly 10" in env.reset(task="restock").observation["body"]
        assert env.step({"value": "GET /"}).observation["status"] == 200


@pytest.mark.parametrize(
    ("arguments", "env_vars", "expected_text"),
    [
        ([], {}, "pick one with --id: 'small', 'large'"),
        (["--id=smal"], {}, "Did you mean 'small'"),
        (["--no-token", "--host=other.test"], {}, "needs a loopback --host"),
        (["--lease=nan"], {}, "--lease: expected"),
        (["--token-file=absent"], {}, "cannot read absent"),
        ([], {"AGENTENV_TOKEN": ""}, "AGENTENV_TOKEN: a token is 16 to"),
        (["--port=USED_PORT"], {}, "Address already in use"),
    ],
)
def test_startup_error_names_its_cause(arguments, env_vars, expected_text):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        substituted = [
            argument.replace("USED_PORT", str(listener.getsockname()[1])) for argument in arguments
        ]
        argv = [*SERVE_COMMAND, SCENARIOS_DIRECTORY / "gridworld.toml", "--port=0", *substituted]
        result = subprocess.run(
            argv, env=build_env_vars(**env_vars), capture_output=True, text=True
        )
    assert result.returncode and expected_text in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("hidden_module", "stream", "expected_text"),
    [("uvicorn", "stderr", ".[serve]"), ("openenv", "stdout", "Serving served at")],
)
def test_serve_requires_its_extra_but_not_openenv(tmp_path, hidden_module, stream, expected_text):
    source = f"import sys; sys.modules[{hidden_module!r}] = None; import agentenv.__main__"
    argv = [
        sys.executable,
        "-c",
        source,
        "serve",
        write_scenario(tmp_path, "CartPole-v1"),
        "--port=0",
    ]
    argv.append(f"--backend={get_local_backend()}")
    with subprocess.Popen(argv, text=True, **{stream: subprocess.PIPE}) as server:
        first_line = getattr(server, stream).readline()
        server.terminate()
    assert expected_text in first_line

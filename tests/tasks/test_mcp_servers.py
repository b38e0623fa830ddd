"""A Harbor task's MCP servers, as its trainer and its agent see them."""

import shutil
import sys
from pathlib import Path

import pytest

import agentenv
from support.compose import require_busybox_image
from support.helpers import START_TIMEOUT
from support.tasks import write_task

SERVERS = """
    [[environment.mcp_servers]]
    name = "remote"
    transport = "http"
    url = "https://example.com/mcp"
    headers = {Authorization = "Bearer ${TOKEN:-none}"}

    [[environment.mcp_servers]]
    name = "local"
    transport = "stdio"
    command = "sh"
    args = ["-c", "echo no such module >&2"]

    [[environment.mcp_servers]]
    name = "silent"
    transport = "stdio"
    command = "sleep"
    args = ["99"]
"""


def test_servers_are_described_and_failed_call_is_error_result(tmp_path, backend):
    config = {"task": write_task(tmp_path, "true", SERVERS), "command_timeout": 1}
    with agentenv.make(
        "Shell-v0", backend=backend, start_timeout=START_TIMEOUT, config=config
    ) as env:
        observation, info = env.reset()
        assert info["mcp_servers"][0] == {
            "name": "remote",
            "transport": "streamable-http",
            "url": "https://example.com/mcp",
            "command": None,
            "args": [],
            "headers": {"Authorization": "Bearer ${TOKEN:-none}"},
        }
        assert observation["output"].startswith("Do it.\n\nMCP servers that are available")
        assert "- silent: stdio transport, command: sleep 99\n" in observation["output"]
        for name, expected in {
            "remote": "is not an http URL of the task's containers",
            "local": "it exited: no such module",
            "silent": "it did not answer within command_timeout",
        }.items():
            result = env.call("call_mcp_tool", name, "tool")
            assert result["isError"]
            assert expected in result["content"][0]["text"]
        with pytest.raises(agentenv.EnvError, match="the MCP server `local` failed"):
            env.call("list_mcp_tools", "local")
        with pytest.raises(agentenv.EnvError, match=r"servers are \['remote', 'local', 'silent'\]"):
            env.call("list_mcp_tools", "other")


def test_server_without_address_is_rejected(tmp_path):
    task = write_task(tmp_path, "true", "environment.mcp_servers = [{name = 'a'}]")
    with pytest.raises(agentenv.ScenarioError, match="the transport sse needs the key `url`"):
        agentenv.make("Shell-v0", config={"task": task})


@pytest.mark.harnesses
def test_trainer_calls_tools_of_real_servers_over_each_transport(tmp_path, backend):
    pytest.importorskip("mcp")
    command = f"{sys.executable} /server/mcp_server.py"
    toml = f"""
        environment.mcp_servers = [
          {{name = "http", transport = "streamable-http", url = "http://gateway/mcp/"}},
          {{name = "sse", url = "http://localhost:8002/sse"}},
          {{name = "pipe", transport = "stdio", command = "sh", args = ["-c", "{command} stdio"]}},
        ]
    """
    (write_task(tmp_path / "task", "true", toml) / "environment").mkdir()
    (tmp_path / "task/environment/docker-compose.yaml").write_text(f"""
        services:
          main:
            command: sh -c '{command} sse 8002 & {command} streamable-http 8001'
            healthcheck: {{test: "bash -c ': </dev/tcp/main/8001 </dev/tcp/main/8002'"}}
          gateway:
            image: {require_busybox_image()}
            command: nc -ll -p 80 -e nc main 8001
    """)
    (tmp_path / "server").mkdir()
    shutil.copy(Path(__file__).parents[1] / "support/mcp_server.py", tmp_path / "server")
    prefixes = {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
    mounts = {"/server": tmp_path / "server"} | {prefix: prefix for prefix in prefixes}
    config = {"task": tmp_path / "task"}
    with agentenv.make(
        "Shell-v0", backend=backend, start_timeout=START_TIMEOUT, config=config, mounts=mounts
    ) as env:
        for server in env.reset()[1]["mcp_servers"]:
            name = server["name"]
            (tool,) = env.call("list_mcp_tools", name)
            assert (tool["name"], tool["inputSchema"]["required"]) == ("add", ["amount"])
            assert env.call("call_mcp_tool", name, "subtract")["isError"]
            env.call("call_mcp_tool", name, "add", {"amount": 2})
            result = env.call("call_mcp_tool", name, "add", {"amount": 3})
            assert (result["structuredContent"], result["isError"]) == ({"result": 5}, False)

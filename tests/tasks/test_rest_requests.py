"""A dict action of RestAPI-v0 reaches the service as it was given."""

import json

import pytest

import agentenv
from support.helpers import require_backend
from support.tasks import require_programs

ECHO_SERVICE = """
import json, os
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode("latin-1")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([self.path, dict(self.headers), body]).encode())
    do_POST = do_GET
HTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def echo_env(tmp_path_factory):
    require_backend("sandbox")
    require_programs("/usr/bin/python3")
    directory = tmp_path_factory.mktemp("echo")
    (directory / "service.py").write_text(ECHO_SERVICE)
    config = {"files": directory, "service": "exec python3 service.py", "grader": "echo 0"}
    with agentenv.make("RestAPI-v0", backend="sandbox", config=config) as env:
        env.reset()
        yield env


@pytest.mark.parametrize(
    ("action", "expected_path", "expected_headers", "expected_body"),
    [
        ({"path": "/search?q=a b"}, "/search?q=a%20b", {}, ""),
        ({"path": "/a HTTP/1.1\nb: c"}, "/a%20HTTP/1.1%0Ab:%20c", {}, ""),
        ({"path": "/", "body": "\n a \n"}, "/", {"content-type": "text/plain"}, "\n a \n"),
        ({"path": "/", "body": b"\xff\0"}, "/", {"content-type": "text/plain"}, "\xff\0"),
        ({"path": "/", "json": "a"}, "/", {"content-type": "application/json"}, '"a"'),
        ({"path": "/", "headers": {"X.Y": "1", "Z": 2}}, "/", {"x.y": "1", "z": "2"}, ""),
        ({"path": "/", "method": "post", "headers": None, "body": None}, "/", {}, ""),
    ],
)
def test_dict_action_is_sent_as_given(
    echo_env, action, expected_path, expected_headers, expected_body
):
    path, headers, body = json.loads(echo_env.step(action)[0]["body"])
    del headers["host"]
    headers.pop("content-length", None)
    assert (path, headers, body) == (expected_path, expected_headers, expected_body)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"path": "/", "headers": {"a": "1\nb: 2"}}, "header 'a'"),
        ({"path": "/", "headers": {"a b": "1"}}, "header 'a b'"),
        ({"path": "/", "headers": ["a"]}, "`headers`"),
        ({"path": "/", "method": "GET /other"}, "`method`"),
        ({"path": "search"}, "`path`"),
        ({"path": "/", "body": {"a": 1}}, "`body`"),
        ({"path": "/", "body": "a", "json": 1}, "not both"),
        ({"path": "/", "json": {1}}, "`json`"),
        ({"path": "/", "params": {"q": 1}}, "'params'"),
        ({"path": "/", "body": "a" * (1 << 20)}, "1,048,576 characters"),
    ],
)
def test_invalid_dict_action_is_reported_in_the_observation(echo_env, action, message):
    observation, _, _, truncated, _ = echo_env.step(action)
    assert observation["status"] == 0 and message in observation["body"] and not truncated

"""Gymnasium envs that use a team's services and shared directories. Guests import this module."""

import socket
import socketserver
import threading
from pathlib import Path

import gymnasium
from gymnasium.spaces import Discrete, Text


class TeamMemberEnv(gymnasium.Env):
    """An action names a method, and the observation is its result."""

    observation_space, action_space = Text(10_000), Discrete(1)

    def __init__(self, port=None):
        if port:
            server = socketserver.ThreadingTCPServer(("127.0.0.1", port), ByteCountHandler)
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self, *, seed=None, options=None):
        return repr(options), {}

    def step(self, action):
        name, *arguments = action or ["do_nothing"]
        return str(getattr(self, name)(*arguments)), 0.0, False, False, {}

    def do_nothing(self):
        return ""

    def send_request(self, host, port, size):
        try:
            with socket.create_connection((host, port)) as connection:
                connection.sendall(bytes(size))
                connection.shutdown(socket.SHUT_WR)
                return connection.makefile().read()
        except OSError as error:
            return type(error).__name__

    def send_broker_handshake(self, role, name):
        """Send the service forwarder's handshake directly, and return the broker's first byte."""
        from agentenv_guest.template_main import connect_to_host

        with connect_to_host() as host:
            host.sendall(role + name + b"\n")
            return host.recv(1)

    def write(self, path, text):
        return Path(path).write_text(text)

    def read(self, path):
        return Path(path).read_text() if Path(path).exists() else None


class ByteCountHandler(socketserver.StreamRequestHandler):
    """Replies with the number of bytes that it received."""

    def handle(self):
        self.wfile.write(b"%d bytes" % len(self.rfile.read()))

"""Launches Chromium in a container, and the static file server for the `site` directory."""

import os
import socket
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from agentenv_guest.network import proxy_forwarder
from agentenv_guest.system import fork_server
from agentenv_guest.tasks.browser.tabs import TabManager
from agentenv_guest.tasks.container.capture import read_log_tail, wait_readable
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec

SITE_URL = "http://localhost/"
_SITE_ADDRESS = ("127.0.0.1", 80)
_FLAGS = [
    "--remote-debugging-pipe",
    "--no-sandbox",  # Chromium's sandbox needs namespaces, which a container cannot create.
    "--user-data-dir=/tmp/chromium",
    "--disable-gpu",
    "--disable-gpu-compositing",
    "--disable-software-rasterizer",
    "--in-process-gpu",
    "--enable-features=NetworkServiceInProcess2",
    "--disable-features=SpareRendererForSitePerProcess,BackForwardCache,PaintHolding",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-breakpad",
    "--disable-smooth-scrolling",
    "--disable-popup-blocking",
    "--no-first-run",
    "--no-startup-window",
    "--font-render-hinting=slight",  # Makes the headless shell's text layout match the browser's.
    "--mute-audio",
]
_XVFB_START_TIMEOUT = 30.0


class _SiteRequestHandler(SimpleHTTPRequestHandler):
    """Serves text as UTF-8, and hides dotfiles."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *arguments: Any) -> None:
        """Disable the access log."""

    def guess_type(self, path: Any) -> str:
        mime_type = super().guess_type(path)
        return f"{mime_type}; charset=utf-8" if mime_type.startswith("text/") else mime_type

    def send_head(self) -> Any:
        if "/." in self.translate_path(self.path).removeprefix(self.directory):
            return self.send_error(404)
        return super().send_head()


def serve_site(container: Container, directory: str) -> None:
    """Serve `directory` at `SITE_URL` from a child process, until `container` closes."""
    handler = partial(_SiteRequestHandler, directory=directory)
    with ThreadingHTTPServer(_SITE_ADDRESS, handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = socket.create_server(_SITE_ADDRESS)  # Unlike server_bind(), no DNS lookup.
        pid = fork_server.fork_child(partial(server.serve_forever, poll_interval=3600))
        container.exit_stack.callback(ContainerProcess(pid).kill_and_reap)


def _start_xvfb(container: Container, viewport_size: tuple[int, int], log_fd: int) -> None:
    ready_read_fd, ready_write_fd = map(container.own_fd, os.pipe())
    argv = ["Xvfb", ":0", "-displayfd", "3", "-screen", "0", "{}x{}x24".format(*viewport_size)]
    process = container.start_process(ProcessSpec(argv, {2: log_fd, 3: ready_write_fd}))
    deadline = time.monotonic() + _XVFB_START_TIMEOUT
    if wait_readable([ready_read_fd, process.pidfd], set(), deadline) != ready_read_fd:
        raise OSError(f"Xvfb did not start: {read_log_tail(log_fd)}")


def launch_browser(
    container: Container,
    settings: dict[str, Any],
    log_fd: int,
    extra_flags: list[str],
    init_script: str,
) -> TabManager:
    """Start Chromium, or raise OSError. `init_script` runs in each page before the page's own."""
    viewport_size = settings["viewport_size"]
    argv = [settings["program"], *_FLAGS, *extra_flags]
    if "https_proxy" in container.env_vars:
        # By default Chromium bypasses the proxy for all of loopback. Later rules take precedence.
        rules = ["<-loopback>", "localhost:80", *container.env_vars["no_proxy"].split(",")]
        bypass_list = ";".join(rule for rule in rules if rule and not rule.startswith(":"))
        argv += [f"--proxy-server={proxy_forwarder.URL}", f"--proxy-bypass-list={bypass_list}"]
    if not settings["headless"]:
        _start_xvfb(container, viewport_size, log_fd)
    command_read_fd, command_write_fd = os.pipe()
    reply_read_fd, reply_write_fd = os.pipe()
    tabs = TabManager(
        container.own_fd(reply_read_fd),
        container.own_fd(command_write_fd),
        viewport_size,
        init_script,
        container.env_spec.revision,
    )
    try:
        fds = {1: log_fd, 2: log_fd, 3: command_read_fd, 4: reply_write_fd}
        env_vars = {} if settings["headless"] else {"DISPLAY": ":0"}
        container.start_process(ProcessSpec(argv, fds, env_vars=env_vars))
    finally:
        os.close(command_read_fd)
        os.close(reply_write_fd)
    return tabs

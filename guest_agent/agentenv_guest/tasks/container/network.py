"""A container's forwarders to the host's proxy and to its team's services."""

import contextlib
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, Protocol

from agentenv_guest.network import proxy_forwarder, services
from agentenv_guest.network.proxy_forwarder import ProxyForwarder
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.spec import ContainerSpec, TaskEnvSpec


class NetworkOwner(Protocol):
    """The part of `Container` that its network uses."""

    runtime: ContainerRuntime
    spec: ContainerSpec
    env_spec: TaskEnvSpec
    env_vars: dict[str, str]
    exit_stack: contextlib.ExitStack

    @property
    def root_fd(self) -> int: ...

    def call_as_root(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


class ContainerNetwork:
    """A forwarder starts in the current network namespace, and stops with the container."""

    def __init__(self, container: NetworkOwner) -> None:
        self._container: NetworkOwner = weakref.proxy(container)  # A cycle would delay its release.
        self._forwarder: ProxyForwarder | None = None

    @property
    def is_open(self) -> bool:
        return self._forwarder is not None

    def start_forwarders(self, is_new: bool) -> None:
        """Start those that the container's specs ask for."""
        container = self._container
        if (allowed_hosts := container.env_spec.allowed_hosts) is not None:
            self.allow_hosts(allowed_hosts, configures_resolver=is_new)
        if services.has_services(env_vars := container.spec.env_vars):
            forwarder_pid = services.start_forwarder(container.runtime.connect_to_host, env_vars)
            container.exit_stack.callback(proxy_forwarder.kill_child, forwarder_pid)

    def allow_hosts(self, allowed_hosts: list[str], configures_resolver: bool) -> None:
        """Forward connections to the host's proxy, and set the proxy variables of new processes."""
        container, spec = self._container, self._container.spec
        if self._forwarder is None:
            self._forwarder = self.start_proxy_forwarder(for_grader=False)
            container.exit_stack.callback(self._forwarder.close)
        if configures_resolver and self._forwarder.is_transparent:
            from agentenv_guest.network.dns import write_resolver_config

            with contextlib.suppress(OSError):  # For example, /etc is a read-only mount.
                container.call_as_root(write_resolver_config)
        self._forwarder.set_allowed_hosts(allowed_hosts)
        service_ports = services.parse_service_ports(spec.env_vars, services.USED_SERVICES_VAR)
        proxy_env_vars = proxy_forwarder.get_proxy_env_vars(
            self._forwarder.url,
            allowed_hosts,
            [*service_ports, *chain.from_iterable((spec.peer_addresses or {}).items())],
        )
        updates = {name: spec.env_vars.get(name, value) for name, value in proxy_env_vars.items()}
        container.env_vars = proxy_env_vars | container.env_vars | updates

    def start_proxy_forwarder(self, for_grader: bool) -> ProxyForwarder:
        """Return a new forwarder, which the caller must close."""
        container = self._container
        if container.env_spec.revision == 1:
            return ProxyForwarder(container.runtime.connect_to_host, for_grader)
        return ProxyForwarder(
            container.runtime.connect_to_host,
            for_grader,
            is_transparent=not for_grader,
            root_fd=container.root_fd,
        )

    def has_traffic(self) -> bool:
        """Return whether the container has used the proxy, or may have used a team service."""
        has_used_proxy = self._forwarder is not None and self._forwarder.has_network_traffic()
        return has_used_proxy or services.has_services(self._container.env_vars)

    def get_refused_hosts(self) -> list[str]:
        return self._forwarder.get_refused_hosts() if self._forwarder else []

    def clear_traffic(self) -> None:
        if self._forwarder:
            self._forwarder.clear_reports()

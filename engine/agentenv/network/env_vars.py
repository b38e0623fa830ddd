"""Builds the environment variables that connect a Gymnasium env's guest to the host's proxy."""

from collections.abc import Mapping

from agentenv.scenario.policy import NetworkPolicy
from agentenv_guest.network import proxy_forwarder, services
from agentenv_guest.network.host_ports import HOST_PORTS_VAR


def get_network_env_vars(policy: NetworkPolicy, env_vars: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for `policy`, in a guest that has the configured `env_vars`."""
    forwarded_rules = policy.list_loopback_ports()
    # HTTP clients reach a forwarded port directly, so that the other ports remain the guest's own.
    proxied_hosts = [rule.host for rule in policy.rules if rule not in forwarded_rules]
    service_ports = services.parse_service_ports(env_vars, services.USED_SERVICES_VAR)
    result = proxy_forwarder.get_proxy_env_vars(proxy_forwarder.URL, proxied_hosts, service_ports)
    if forwarded_rules:
        result[HOST_PORTS_VAR] = " ".join(f"{rule.host}:{rule.port}" for rule in forwarded_rules)
    return result

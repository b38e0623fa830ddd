"""Selects the env adapter for the entry points, `template_main` and `microvm_main`.

An adapter is imported only when it is selected, so a task guest imports no numpy or gymnasium.
"""

from agentenv_guest.network.connections import HostConnector
from agentenv_guest.runtime.adapter import EnvAdapter


def create_adapter(name: str, connect_to_host: HostConnector) -> EnvAdapter:
    if name == "tasks":
        from agentenv_guest.tasks.adapter import TaskAdapter

        return TaskAdapter(connect_to_host)
    if name == "sandbox":
        from agentenv_guest.tasks.sandbox.adapter import SandboxAdapter

        return SandboxAdapter(connect_to_host)
    from agentenv_guest.gym.adapter import GymnasiumAdapter

    return GymnasiumAdapter(connect_to_host)

"""Changes the network policy of a running sandbox."""

import pickle

import anyio

from agentenv.errors import SandboxError
from agentenv.sandboxes.machine import Machine
from agentenv.sandboxes.options import SandboxOptions, apply_overrides
from agentenv.utils.text import escape_controls
from agentenv_guest.network.proxy_forwarder import ROLE_AGENT
from agentenv_guest.protocol.frames import ProtocolError, ReplyField


async def set_network(machine: Machine, network_options: SandboxOptions) -> None:
    """Apply `network_options` on the host, and then start or update the guest's forwarders."""

    async def apply_options() -> None:
        machine.options = apply_overrides(machine.options, network_options)
        policy = machine.options.network_policy
        env_spec = machine.spec.env_spec._replace(allowed_hosts=policy.list_hosts())
        machine.spec = machine.spec._replace(env_spec=env_spec)
        with anyio.CancelScope(shield=True):  # The proxy must agree with `machine.options`.
            await machine.provider.set_network_policies(machine.guest, {ROLE_AGENT: policy})
            reply = await machine.guest.channel.request(
                ["open_network"], pickle.dumps(machine.spec), machine.options.start_timeout
            )
        match reply:
            case [[0, ReplyField.VALUE, None]]:
                return
            case [[0, ReplyField.VALUE, str(error)]]:
                raise SandboxError(f"the network did not open: {escape_controls(error[:200])}")
        raise ProtocolError("an invalid reply to open_network")

    await machine.run_operation(apply_options)

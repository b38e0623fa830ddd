"""Injects the faults of a scenario's `[chaos]` table into one guest's requests."""

import logging
import random
import signal
from dataclasses import replace
from functools import partial

from agentenv.scenario.model import ChaosConfig
from agentenv.scheduler.connection import RequestBatch
from agentenv.scheduler.manager import GuestHandle
from agentenv_guest.protocol import frames

logger = logging.getLogger("agentenv")


def _wrap_frame_with_fault(fault_name: str, amount: float, frame: bytes) -> bytes:
    """Return a request that makes the guest inject `fault_name` while it handles `frame`."""
    request_id = frames.HEADER.unpack_from(frame)[1]
    return frames.pack_frame(
        request_id, frames.pack_message(["inject_fault", fault_name, amount]), frame
    )


class FaultInjector:
    """A `FrameFilter` that injects faults at the rate set in `chaos`.

    Requests that are sent again after a restart bypass it.
    """

    def __init__(self, chaos: ChaosConfig, guest_handle: GuestHandle) -> None:
        self.injected_count = 0
        self._chaos, self._guest_handle = chaos, guest_handle
        self._rng = random.Random(f"{chaos.seed} {guest_handle.chaos_stream}")
        self._is_checkpoint_fault_pending = False

    def __call__(self, batch: RequestBatch, frame: bytes) -> bytes:
        """Return the frame to send instead of `frame`, possibly after injecting a fault."""
        if batch.is_internal:
            # Checkpoint timing varies between runs, so internal requests must not advance `_rng`.
            if not self._is_checkpoint_fault_pending:
                return frame
            self._is_checkpoint_fault_pending = False
            return self._inject_fault("kill-mid-checkpoint", frame)
        if self._rng.random() >= self._chaos.rate:
            return frame
        fault_name = self._rng.choice(self._chaos.faults)
        if fault_name == "kill-mid-checkpoint":
            self._is_checkpoint_fault_pending = True
            return frame
        return self._inject_fault(fault_name, frame)

    def _inject_fault(self, fault_name: str, frame: bytes) -> bytes:
        supervisor = self._guest_handle.supervisor
        if (guest := supervisor.guest) is None:
            return frame
        self.injected_count += 1
        logger.debug("%s: chaos injects %s", supervisor.spec.name, fault_name)
        match fault_name:
            case "kill":
                pass
            case "freeze":
                guest.process.send_signal(signal.SIGSTOP)
                return frame
            case "kill-in-recovery":
                supervisor.restorer.replay_fault_injector = partial(
                    _wrap_frame_with_fault, "kill-mid-step", 0
                )
            case "kill-template":
                if template_process := supervisor.spec.template.process:
                    template_process.kill()
            case "damage-checkpoint":
                self._damage_newest_checkpoint()
            case "slow":
                return _wrap_frame_with_fault(fault_name, self._chaos.delay, frame)
            case _:
                return _wrap_frame_with_fault(
                    fault_name, self._guest_handle.group.get_limits().memory_bytes, frame
                )
        guest.process.kill()
        return frame

    def _damage_newest_checkpoint(self) -> None:
        recovery_log = self._guest_handle.connection.recovery_log
        if not (segments := recovery_log.get_segments()):
            return
        checkpoint = segments[-1].checkpoint
        if checkpoint.memory_checkpoint and checkpoint.memory_checkpoint.template.process:
            checkpoint.memory_checkpoint.template.process.kill()
        if checkpoint.state:
            damaged_checkpoint = replace(checkpoint, state=checkpoint.state[:-1])
            recovery_log.replace_segments(
                (*segments[:-1], segments[-1]._replace(checkpoint=damaged_checkpoint))
            )

"""Tracks the host-side state of each env of a vector env. `ResultTable` stores the results.

Only the methods of `EnvStateTable` change this state. Other modules read its collections, whose
types are read-only. The state is kept in collections of env ids, not in a field of each env, so
that a step without faults only tests whether a collection is empty, and does no work per env.

An env has two independent state machines. The first tracks its instance in the guest:

    transition                 effect
    (construction)             in `never_reset` and `needs_reset`
    complete_reset             leaves `never_reset`, `needs_reset`, `rebuilt`, `undeclared_faults`
    record_instance_loss       enters `rebuilt`; with a fault, also `undeclared_faults`
    declare_fault              leaves `undeclared_faults`
    discard_initial_instance   enters `rebuilt`
    fail_request               enters `needs_reset`
    require_reset              enters `needs_reset`
    restore_entry              as in the entry of a snapshot or a save

The second tracks its latest reset or step request, whose answer is a result or an error:

    call                   sent                  answered      returned to the caller
    lockstep               begin_lockstep_call   mark_ready    end_lockstep_call
    `send` and `recv`      mark_in_flight        mark_ready    take_ready, take_failed
    one env, independent   begin_independent     mark_ready,   end_independent
                                                 then claim_*

`fail_request` answers with an error instead of a result. A lockstep call tracks no env in
`in_flight`: it sets `is_interrupted` until it ends, so the flag remains set if it is cancelled.
The other calls set it if an interrupt leaves a transition half done.
`discard_results` returns every env to idle, and clears the flag.

`find_violated_invariants` lists the invariants that hold between any two public calls.
"""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import psutil

from agentenv.errors import EnvError
from agentenv.faults import Fault, FaultKind
from agentenv.recovery.supervisor import SupervisorState
from agentenv.scheduler.fault_injection import FaultInjector
from agentenv.scheduler.manager import GuestHandle
from agentenv.utils.interrupts import atomic
from agentenv.vector.routing import RequestRouter

_FROZEN_STATE = "frozen"


@dataclass
class EnvRecord:
    """The host's bookkeeping for one env.

    Attributes:
        seed: The seed of the latest seeded reset.
        episode_seed: The seed of the latest reset, or None if that reset had no seed.
        restart_count: The number of restarts, exact or not.
        loss_count: The number of restarts that lost the instance.
        declared_fault: The latest fault that a step has reported.
        last_fault: The cause of the latest restart, and the guest's last output.
        attributes: The pickled values from `set_attr`, which are applied to each new instance.
        elapsed_seconds: The reading of a task env's `EpisodeClock`, if its episode has a timeout.
    """

    seed: int | None = None
    episode_seed: int | None = None
    restart_count: int = 0
    loss_count: int = 0
    declared_fault: Fault | None = None
    last_fault: str | None = None
    attributes: dict[str, bytes] = field(default_factory=dict)
    elapsed_seconds: float = 0.0


class ResetSeed(NamedTuple):
    """The `seed` argument of a reset and, for a new env without one, the engine's entropy."""

    argument: int | None
    entropy: tuple[int, bool] | None = None  # The arguments of the guest's `provide_entropy`.


class FinalStep(NamedTuple):
    """The end of an episode in same-step mode, to be returned with the next reset's result."""

    outcome: bytes
    info: dict[str, Any]


class EnvStateTable:
    def __init__(self, router: RequestRouter) -> None:
        env_ids = router.all_env_ids
        self._router = router
        self._base_seed = secrets.randbits(30)
        self._never_reset = set(env_ids)
        self._needs_reset = set(env_ids)
        self._rebuilt: set[int] = set()
        self._undeclared_faults: dict[int, Fault] = {}
        self._consecutive_faults: dict[int, int] = {}
        self._final_steps: dict[int, FinalStep] = {}
        self._in_flight: set[int] = set()
        self._independent: set[int] = set()
        self._claimed: set[int] = set()
        self._ready: deque[int] = deque()
        self._errors: dict[int, EnvError] = {}

        # The same objects under read-only types. A property would cost a call on every step.
        self.records: Sequence[EnvRecord] = [EnvRecord() for _ in env_ids]
        self.never_reset: Set[int] = self._never_reset
        self.needs_reset: Set[int] = self._needs_reset  # Cannot step until reset.
        self.rebuilt: Set[int] = self._rebuilt  # The instance was lost, and no reset has followed.
        # The causes of instance losses that no result has reported yet.
        self.undeclared_faults: Mapping[int, Fault] = self._undeclared_faults
        self.consecutive_faults: Mapping[int, int] = self._consecutive_faults
        self.final_steps: Mapping[int, FinalStep] = self._final_steps
        self.in_flight: Set[int] = self._in_flight  # Sent a request whose answer is not returned.
        self.independent: Set[int] = self._independent  # In flight, but not returned by `recv`.
        self.ready: Sequence[int] = self._ready  # Answered, in order of arrival.
        self.errors: Mapping[int, EnvError] = self._errors  # Answered with an error.
        self.is_interrupted = False

        # Transitions that run for each reply, bound directly so that they add no Python frame.
        self.mark_ready: Callable[[int], None] = self._ready.append
        self.mark_all_ready: Callable[[Iterable[int]], None] = self._ready.extend

    def find_violated_invariants(self) -> list[str]:
        """Return the invariants that are violated. The list is empty unless there is a bug."""
        ready = set(self._ready)
        answered = ready | self._claimed
        invariants = {
            "an env that was never reset needs a reset": self._never_reset <= self._needs_reset,
            "an env with an undeclared fault is rebuilt": (
                self._undeclared_faults.keys() <= self._rebuilt
            ),
            "a claimed env is independent, and an independent env is in flight": (
                self._claimed <= self._independent <= self._in_flight
            ),
            "an env has at most one answer": len(answered) == len(self._ready) + len(self._claimed),
            "an answered env is in flight, unless a call was interrupted": (
                self.is_interrupted or answered <= self._in_flight
            ),
            "an env with an error is answered, and needs a reset": (
                self._errors.keys() <= answered & self._needs_reset
            ),
            "an env with a final step awaits an answer": (
                answered.isdisjoint(self._final_steps)
                and (self.is_interrupted or self._final_steps.keys() <= self._in_flight)
            ),
        }
        return [statement for statement, holds in invariants.items() if not holds]

    # Seeds and attributes.

    def assign_reset_seed(self, env_id: int, requested_seed: int | None) -> ResetSeed:
        """Choose and record the seed of a reset that is about to be sent."""
        reset_seed = self._choose_seed(env_id, requested_seed)
        self.records[env_id].episode_seed = reset_seed.argument
        return reset_seed

    def _choose_seed(self, env_id: int, requested_seed: int | None) -> ResetSeed:
        record, group = self.records[env_id], self._router.guest_handle_by_env[env_id].group
        if requested_seed is not None:
            record.seed = requested_seed
            return ResetSeed(requested_seed)
        group_seed = group.options.seed
        if record.seed is None:
            index = self._router.get_index_in_group(env_id)
            record.seed = self._base_seed + env_id if group_seed is None else group_seed + index
        if env_id in self._never_reset:
            if group_seed is not None:
                return ResetSeed(record.seed)
            seed, is_replacement = record.seed, False
        elif env_id in self._rebuilt:
            # Derived from `loss_count`, so that exact recoveries do not change later episodes.
            sequence = np.random.SeedSequence([record.seed, env_id, record.loss_count])
            seed, is_replacement = int(sequence.generate_state(1)[0]) >> 1, True
        else:
            return ResetSeed(None)
        # User code gets only the caller's arguments. A task env is the engine's own code.
        if group.profile.runs_user_code:
            return ResetSeed(None, (seed, is_replacement))
        return ResetSeed(seed)

    def record_seed(self, env_id: int, seed: int | None) -> None:
        self.records[env_id].seed = seed

    def record_elapsed_seconds(self, env_id: int, seconds: float) -> None:
        self.records[env_id].elapsed_seconds = seconds

    def record_attributes(self, env_id: int, pickled_values: Mapping[str, bytes]) -> None:
        self.records[env_id].attributes.update(pickled_values)

    # The instance's state machine.

    def complete_reset(self, env_id: int) -> None:
        self._never_reset.discard(env_id)
        self._needs_reset.discard(env_id)
        self._rebuilt.discard(env_id)
        self._undeclared_faults.pop(env_id, None)

    def require_reset(self, env_ids: Iterable[int]) -> None:
        self._needs_reset.update(env_ids)

    def record_restart(self, env_id: int, cause: str) -> None:
        self.records[env_id].restart_count += 1
        self.records[env_id].last_fault = cause

    def record_instance_loss(self, env_id: int, undeclared_fault: Fault | None = None) -> None:
        """Mark the env as rebuilt. Its next step reports `undeclared_fault`, if there is one."""
        self.records[env_id].loss_count += 1
        self._rebuilt.add(env_id)
        if undeclared_fault is not None:
            self._undeclared_faults[env_id] = undeclared_fault

    def discard_initial_instance(self, env_id: int) -> None:
        """Mark the env as rebuilt after its first reset raised. It had no state to lose."""
        self._rebuilt.add(env_id)

    def declare_fault(self, env_id: int, fault: Fault) -> None:
        self.records[env_id].declared_fault = fault
        self._undeclared_faults.pop(env_id, None)

    def count_fault(self, env_id: int) -> int:
        """Increment and return the env's number of consecutive faults."""
        self._consecutive_faults[env_id] = count = self._consecutive_faults.get(env_id, 0) + 1
        return count

    def set_next_fault_count(self, env_id: int, fault_count: int) -> None:
        """Set the value that the next `count_fault` returns. With 0, that fault is not counted."""
        self._consecutive_faults[env_id] = fault_count - 1

    def clear_fault_count(self, env_id: int) -> None:
        self._consecutive_faults.pop(env_id, None)

    # The request's state machine.

    def defer_final_step(self, env_id: int, outcome: bytes, info: dict[str, Any]) -> None:
        self._final_steps[env_id] = FinalStep(outcome, info)

    def take_final_step(self, env_id: int) -> FinalStep:
        return self._final_steps.pop(env_id)

    def fail_request(self, env_id: int, error: EnvError) -> None:
        self._errors[env_id] = error
        self._consecutive_faults.pop(env_id, None)
        self._final_steps.pop(env_id, None)
        self._needs_reset.add(env_id)
        self._ready.append(env_id)

    def mark_interrupted(self) -> None:
        """Require a reset as the next call. That reset discards the pending results."""
        self.is_interrupted = True

    def begin_lockstep_call(self) -> None:
        self.is_interrupted = True

    def end_lockstep_call(self) -> EnvError | None:
        """Return the error of the lowest env id that has one, and discard the other errors."""
        error = None
        if self._errors:
            error = self._errors[min(self._errors)]
            self._errors.clear()
        self._ready.clear()
        self.is_interrupted = False
        return error

    def mark_in_flight(self, env_ids: Iterable[int]) -> None:
        """Complete a send, and clear the flag that guards against a partially sent batch."""
        self._in_flight.update(env_ids)
        self.is_interrupted = False

    def take_ready(self, env_count: int) -> list[int]:
        self.is_interrupted = True
        env_ids = [self._ready.popleft() for _ in range(env_count)]
        self._in_flight.difference_update(env_ids)
        self.is_interrupted = False
        return env_ids

    @atomic
    def take_failed(self) -> EnvError:
        """Return the error of the lowest env id that has one. Other answers remain ready."""
        env_id = min(self._errors)
        self._ready.remove(env_id)
        self._in_flight.remove(env_id)
        return self._errors.pop(env_id)

    def begin_independent(self, env_id: int) -> None:
        """Complete a send, and clear the flag that guards against a partially sent request."""
        self._in_flight.add(env_id)
        self._independent.add(env_id)
        self.is_interrupted = False

    def claim_answer(self, env_id: int) -> bool:
        """Move an independent env out of `ready`. Return whether it has been answered."""
        if env_id in self._ready:
            was_interrupted, self.is_interrupted = self.is_interrupted, True
            self._ready.remove(env_id)
            self._claimed.add(env_id)
            self.is_interrupted = was_interrupted
        return env_id in self._claimed

    def claim_all_answers(self) -> list[int]:
        """Empty `ready`, and return its env ids. Every env in flight must be independent."""
        env_ids = list(self._ready)
        self._claimed.update(env_ids)
        self._ready.clear()
        return env_ids

    def end_independent(self, env_id: int) -> EnvError | None:
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        self._claimed.remove(env_id)
        self._independent.remove(env_id)
        self._in_flight.remove(env_id)
        error = self._errors.pop(env_id, None)
        self.is_interrupted = was_interrupted
        return error

    def discard_results(self) -> None:
        """Discard all answers and pending requests. Every guest must be idle."""
        self.is_interrupted = True
        for env_ids in (self._in_flight, self._independent, self._claimed, self._ready):
            env_ids.clear()
        self._final_steps.clear()
        self._errors.clear()
        self.is_interrupted = False

    # Snapshots and saves.

    def export_entry(self, env_id: int) -> dict[str, Any]:
        """Return an env's instance state as plain data. Saves store it, so its keys are frozen."""
        record = self.records[env_id]
        return {
            "seed": record.seed,
            "losses": record.loss_count,
            "attributes": dict(record.attributes),
            "elapsed_seconds": record.elapsed_seconds,
            "needs_reset": env_id in self._needs_reset,
            "was_never_reset": env_id in self._never_reset,
            "is_rebuilt": env_id in self._rebuilt,
            "undeclared": str(fault) if (fault := self._undeclared_faults.get(env_id)) else None,
            "faults_in_a_row": self._consecutive_faults.get(env_id),
        }

    def restore_entry(self, env_id: int, entry: dict[str, Any]) -> None:
        record = self.records[env_id]
        record.seed = entry["seed"]
        record.loss_count = entry["losses"]
        record.attributes = dict(entry["attributes"])
        record.elapsed_seconds = entry.get("elapsed_seconds", 0.0)  # Release 1 stored none.
        self.complete_reset(env_id)
        self.clear_fault_count(env_id)
        for key, env_ids in (
            ("needs_reset", self._needs_reset),
            ("was_never_reset", self._never_reset),
            ("is_rebuilt", self._rebuilt),
        ):
            if entry[key]:
                env_ids.add(env_id)
        if entry["undeclared"]:
            self._undeclared_faults[env_id] = Fault(FaultKind.FROM_SAVE, entry["undeclared"])
        if entry["faults_in_a_row"] is not None:
            self._consecutive_faults[env_id] = entry["faults_in_a_row"]

    def restore_unread(self, env_ids: Sequence[int]) -> None:
        """Mark as ready the envs whose results `recv` had not returned at the time of a save."""
        self._ready.extend(env_ids)
        self._in_flight.update(env_ids)


@dataclass(frozen=True)
class EnvStatus:
    """The status of one env, as returned by `status()`.

    Attributes:
        state: The state of the env's guest: `"starting"`, `"running"`, `"copying"`, `"paused"`,
            `"restarting"`, `"stopping"`, `"stopped"`, `"failed"`, or `"frozen"` if a signal such as
            SIGSTOP has stopped its process on this host.
        backend: The guest's backend: `"firecracker"`, `"sandbox"` or `"process"`.
        restarts: How many times the guest was restarted, or the env's instance was replaced after
            an exception. Exact recoveries are included.
        pid: The id of the guest's process or VMM on its host. None unless `state` is `"running"`
            or `"frozen"`.
        seed: The seed of the latest seeded reset or fork. After an unseeded first reset, the random
            seed that `np_random` got unless the factory had created it. None before any reset.
        last_fault: The cause of the latest restart and the guest's last output, or None.
        injected: The number of faults that the `chaos` option has injected into the guest.
        node: In a cluster, Ray's id of the node that runs the guest. Otherwise None.
    """

    state: str
    backend: str
    restarts: int
    pid: int | None
    seed: int | None
    last_fault: str | None
    injected: int
    node: str | None

    @classmethod
    def from_guest(cls, guest_handle: GuestHandle, state: str, record: EnvRecord) -> Self:
        connection, guest = guest_handle.connection, guest_handle.supervisor.guest
        injector = connection.fault_injector
        return cls(
            state=state,
            backend=guest_handle.backend,
            restarts=record.restart_count,
            pid=connection.pid if state in (SupervisorState.RUNNING, _FROZEN_STATE) else None,
            seed=record.seed,
            last_fault=record.last_fault,
            injected=injector.injected_count if isinstance(injector, FaultInjector) else 0,
            node=guest.node_id if guest else None,
        )


def get_guest_state(guest_handle: GuestHandle) -> str:
    """Return the value of `EnvStatus.state` for the envs of a guest."""
    state, pid = _get_effective_state(guest_handle), guest_handle.connection.pid
    guest = guest_handle.supervisor.guest
    if state is SupervisorState.RUNNING and pid and guest and guest.node_id is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return _FROZEN_STATE
    return state.value


def _get_effective_state(guest_handle: GuestHandle) -> SupervisorState:
    """Return the supervisor's state, corrected by the state of the connection.

    The multiplexer detects a fault before the supervisor does, and can have attached a new guest
    before the supervisor's state changes.
    """
    state, connection = guest_handle.supervisor.state, guest_handle.connection
    is_running = connection.attachment if state is SupervisorState.PAUSED else connection.pid
    if is_running and state in (
        SupervisorState.STARTING,
        SupervisorState.COPYING,
        SupervisorState.PAUSED,
        SupervisorState.RESTARTING,
    ):
        return SupervisorState.RUNNING
    if connection.pid is None and state is SupervisorState.RUNNING:
        return SupervisorState.RESTARTING
    return state

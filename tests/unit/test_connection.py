"""Tests the connection's state machine through a real multiplexer, with pipes as the guest."""

import itertools
import os
import time
from contextlib import ExitStack, closing

import pytest

from agentenv.backends.channel import Channel
from agentenv.faults import Fault, FaultKind
from agentenv.recovery import log
from agentenv.recovery.messages import LifecycleOperation, SupervisorResponse
from agentenv.scheduler.connection import (
    TRANSITIONS,
    ConnectionEvent,
    ConnectionState,
    RequestBatch,
)
from agentenv.scheduler.multiplexer import Multiplexer
from agentenv.scheduler.transport import EpollTransport
from agentenv_guest.protocol import frames

STARTING, CONNECTED, SUSPENDED, PAUSED, RESUMING, RECOVERING, FAILED = ConnectionState
GUEST_READY, FAULT, OPERATION_STARTED, IDLE_TIMEOUT, WAKE, RESTART_FAILED = ConnectionEvent
EVENTS_TO_REACH = {
    STARTING: [],
    CONNECTED: [GUEST_READY],
    SUSPENDED: [GUEST_READY, OPERATION_STARTED],
    PAUSED: [GUEST_READY, IDLE_TIMEOUT],
    RESUMING: [GUEST_READY, IDLE_TIMEOUT, WAKE],
    RECOVERING: [GUEST_READY, FAULT],
    FAILED: [GUEST_READY, FAULT, RESTART_FAILED],
}
SUPERVISED_STATES = [SUSPENDED, PAUSED, RESUMING, RECOVERING]
RESTART_FAULT = Fault(FaultKind.RESTART_FAILED, "no memory")


class ConnectionHarness:
    """Acts as the connection's supervisor, vector env and guest."""

    def __init__(self, exit_stack):
        self.exit_stack = exit_stack
        self.supervisor_requests = []
        self.losses = []
        self.outcomes = []
        self.wake_count = 0
        self.multiplexer = exit_stack.enter_context(closing(Multiplexer(EpollTransport())))
        self.connection = self.multiplexer.create_connection(
            self, print, step_timeout=60, idle_timeout=0.001, journal_bytes=1 << 20
        )
        self.multiplexer.tick_seconds = 0
        self.connection.bind(range(1), self)

    def submit_request(self, request):
        self.supervisor_requests.append(request)

    def wake(self):
        self.wake_count += 1

    def get_digests(self, env_ids):
        return [None] * len(env_ids)

    def on_restart(self, env_ids, fault, output, lost_env_ids):
        assert isinstance(fault, Fault)

    def create_channel(self):
        channel, (read_fd, write_fd) = Channel.create_with_pipes()
        self.exit_stack.callback(channel.close)
        self.guest_input = self.exit_stack.enter_context(open(read_fd, "rb", buffering=0))  # noqa: SIM115
        self.guest_output = self.exit_stack.enter_context(open(write_fd, "wb", buffering=0))  # noqa: SIM115
        os.set_blocking(read_fd, False)
        return channel

    def send_request(self):
        batch = RequestBatch(print, lambda env_ids, fault: self.losses.append(fault))
        frame = frames.pack_frame(batch.id, b"request")
        self.multiplexer.submit(batch, [(self.connection, range(1), frame)])
        return frame

    def trigger_event(self, event):
        if event is GUEST_READY:
            self.connection.on_guest_ready(
                self.create_channel(), os.getpid(), SupervisorResponse(log.INITIAL_SEGMENTS)
            )
        elif event is RESTART_FAILED:
            self.connection.on_restart_failed(RESTART_FAULT)
        elif event is FAULT:
            self.guest_output.close()
            self.multiplexer.poll(0)
        elif event is OPERATION_STARTED:
            self.multiplexer.run_operation(
                self.connection, LifecycleOperation(), self.outcomes.append
            )
        elif event is IDLE_TIMEOUT:
            for _ in range(2):
                time.sleep(self.connection.idle_timeout)
                self.multiplexer.poll(0)
        else:
            self.multiplexer.wake(self.connection)
        self.multiplexer.callback_queue.run_pending()

    def enter_state(self, state):
        for event in EVENTS_TO_REACH[state]:
            self.trigger_event(event)
        assert self.connection.state is state


@pytest.fixture
def harness():
    with ExitStack() as exit_stack:
        yield ConnectionHarness(exit_stack)


@pytest.mark.parametrize(
    ("state", "event"), [(state, event) for state in TRANSITIONS for event in TRANSITIONS[state]]
)
def test_trigger_causes_listed_transition(harness, state, event):
    harness.enter_state(state)
    request_count = len(harness.supervisor_requests)
    harness.trigger_event(event)
    assert harness.connection.state is TRANSITIONS[state][event]
    assert (harness.connection.attachment is not None) == (event is GUEST_READY)
    assert len(harness.supervisor_requests) - request_count == (state is CONNECTED)


@pytest.mark.parametrize(
    ("state", "event"),
    [
        (STARTING, RESTART_FAILED),
        *itertools.product([CONNECTED, FAILED], [GUEST_READY, RESTART_FAILED]),
    ],
)
def test_illegal_event_raises_and_keeps_state(harness, state, event):
    harness.enter_state(state)
    with pytest.raises(RuntimeError, match=f"{event.name} is illegal in {state.name}"):
        harness.trigger_event(event)
    assert harness.connection.state is state


@pytest.mark.parametrize("state", ConnectionState)
def test_connection_is_idle_only_without_pending_request_or_supervisor_response(harness, state):
    harness.enter_state(state)
    assert harness.connection.is_idle() == (state in (CONNECTED, PAUSED, FAILED))
    harness.send_request()
    assert not harness.connection.is_idle()


@pytest.mark.parametrize("state", [STARTING, *SUPERVISED_STATES])
def test_deferred_requests_are_sent_once_connected(harness, state):
    harness.enter_state(state)
    expected_bytes = harness.send_request() + harness.send_request()
    assert harness.wake_count == (state in (PAUSED, RESUMING))
    harness.trigger_event(GUEST_READY)
    assert harness.guest_input.read() == expected_bytes


@pytest.mark.parametrize("state", SUPERVISED_STATES)
def test_failure_loses_pending_and_later_requests(harness, state):
    harness.enter_state(state)
    harness.send_request()
    harness.trigger_event(RESTART_FAILED)
    harness.send_request()
    harness.multiplexer.poll(0)
    assert harness.losses == [RESTART_FAULT] * 2
    assert harness.outcomes == ([None] if state is SUSPENDED else [])


def test_channel_closed_by_supervisor_is_not_attached(harness):
    (channel := harness.create_channel()).close()
    harness.connection.on_guest_ready(
        channel, os.getpid(), SupervisorResponse(log.INITIAL_SEGMENTS)
    )
    harness.multiplexer.poll(0)
    assert harness.connection.state is STARTING

"""Tests the epoll transport's write buffering, over a pair of pipes and over one socket."""

import os
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest

from agentenv.backends.channel import Channel
from agentenv.scheduler.transport import EpollTransport
from agentenv.utils.callback_queue import CallbackQueue

LARGE_PAYLOAD = bytes(range(256)) * (16 << 10)  # 4 MiB, more than a pipe or a socket buffers.


@pytest.fixture
def write_errors():
    return []


@pytest.fixture
def transport(write_errors):
    with closing(EpollTransport()) as transport, closing(CallbackQueue()) as callback_queue:
        transport.bind(
            SimpleNamespace(callback_queue=callback_queue, on_write_error=write_errors.append)
        )
        yield transport


@pytest.fixture(params=["pipes", "socket"])
def peer(request, transport):
    if request.param == "pipes":
        channel, (read_fd, write_fd) = Channel.create_with_pipes()
    else:
        host_fd, read_fd = (end.detach() for end in socket.socketpair())
        channel, write_fd = Channel(host_fd, host_fd), os.dup(read_fd)
    with (
        closing(channel),
        open(read_fd, "rb", buffering=0) as reader,
        open(write_fd, "wb", buffering=0) as writer,
    ):
        os.set_blocking(read_fd, False)
        read_key = transport.register(channel)
        yield SimpleNamespace(channel=channel, read_key=read_key, reader=reader, writer=writer)


def test_buffered_writes_arrive_in_order(transport, peer):
    transport.write_buffered(peer.channel, LARGE_PAYLOAD)
    transport.write_buffered(peer.channel, b"end")
    assert transport.get_write_key(peer.channel) in transport.blocked_keys
    assert transport.get_wait_fd(peer.channel) is None
    received = bytearray()
    while chunk := peer.reader.read():
        received += chunk
        transport.wait(0)
    assert received == LARGE_PAYLOAD + b"end"
    assert not transport.blocked_keys
    assert transport.wait(0) == []


def test_reply_is_readable_while_writes_are_blocked(transport, peer):
    transport.write_buffered(peer.channel, LARGE_PAYLOAD)
    peer.writer.write(b"reply")
    assert [key for key, _ in transport.wait(0)] == [peer.read_key]
    assert transport.read(peer.read_key, 100) == b"reply"


def test_failed_buffered_write_is_reported_once(transport, peer, write_errors):
    transport.write_buffered(peer.channel, LARGE_PAYLOAD)
    peer.reader.close()
    peer.writer.close()
    transport.wait(0)
    transport.wait(0)
    assert write_errors == [peer.read_key]
    assert not transport.blocked_keys


def test_unregister_discards_unsent_data(transport, peer):
    transport.write_buffered(peer.channel, LARGE_PAYLOAD)
    transport.unregister(peer.channel)
    peer.reader.read()
    peer.writer.write(b"reply")
    assert transport.wait(0) == []
    assert peer.reader.read() is None

"""Connects a client in one guest of a team to a service in another, as the scenario declares.

The host cannot open a connection to a guest, so the provider keeps one idle connection, an offer,
open to the broker. For each client the broker takes the offer, exchanges `HANDSHAKE` with the
provider to check that the offer is live, sends `HANDSHAKE` to the client, and then copies both
directions until one closes.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from agentenv.network.streams import STREAM_ERRORS, TrafficMeter, copy_stream
from agentenv_guest.network.services import HANDSHAKE, ROLE_SERVICE_PROVIDER

_SERVICE_TIMEOUT = 15.0  # Long enough for a provider that is being reset or restarted.
_MAX_NAME_BYTES = 64


class ServiceRoute(NamedTuple):
    """The agent that provides a service, and the agents that may connect to it."""

    provider: str
    clients: list[str]


@dataclass
class _Offer:
    """An idle connection from a provider. It closes when `is_finished` is set."""

    stream: ByteStream
    meter: TrafficMeter
    is_finished: anyio.Event = field(default_factory=anyio.Event)


class ServiceBroker:
    def __init__(self, routes: Mapping[str, ServiceRoute]) -> None:
        self._routes = routes
        self._offers: dict[str, _Offer] = {}
        self._offer_waiters: set[anyio.Event] = set()

    async def serve(self, agent: str, role: bytes, guest: ByteStream, meter: TrafficMeter) -> None:
        """Handle a connection from `agent`. Return at once if no route allows it."""
        with anyio.fail_after(_SERVICE_TIMEOUT):
            line = await BufferedByteReceiveStream(guest).receive_until(b"\n", _MAX_NAME_BYTES)
        name = line.decode()
        if (route := self._routes.get(name)) is None:
            return
        if role == ROLE_SERVICE_PROVIDER and agent == route.provider:
            await self._publish_offer(name, _Offer(guest, meter))
        elif role != ROLE_SERVICE_PROVIDER and agent in route.clients:
            await self._connect_client(name, guest, meter)

    async def _publish_offer(self, name: str, offer: _Offer) -> None:
        """Replace the current offer for service `name`, and wait until `offer` is finished."""
        if stale_offer := self._offers.get(name):
            stale_offer.is_finished.set()
        self._offers[name] = offer
        while self._offer_waiters:
            self._offer_waiters.pop().set()
        await offer.is_finished.wait()

    async def _take_offer(self, name: str) -> _Offer:
        while name not in self._offers:
            self._offer_waiters.add(offer_published := anyio.Event())
            await offer_published.wait()
        return self._offers.pop(name)

    async def _connect_client(self, name: str, client: ByteStream, meter: TrafficMeter) -> None:
        meter.on_traffic()
        with contextlib.ExitStack() as taken_offers:
            with anyio.fail_after(_SERVICE_TIMEOUT):
                while True:
                    offer = await self._take_offer(name)
                    taken_offers.callback(offer.is_finished.set)
                    # The handshake fails if the offer is from an earlier guest or episode.
                    with contextlib.suppress(*STREAM_ERRORS):
                        offer.meter.on_traffic()
                        await offer.stream.send(HANDSHAKE)
                        await offer.stream.receive(len(HANDSHAKE))
                        break
            await client.send(HANDSHAKE)

            async def forward_stream(
                source: ByteStream,
                sink: ByteStream,
                sender_meter: TrafficMeter,
                receiver_meter: TrafficMeter,
            ) -> None:
                def record_traffic(size: int) -> None:
                    sender_meter.record_sent(size)
                    receiver_meter.on_traffic()
                    receiver_meter.record_received(size)

                await copy_stream(source, sink, record_traffic)
                task_group.cancel_scope.cancel()

            async with anyio.create_task_group() as task_group:
                task_group.start_soon(forward_stream, client, offer.stream, meter, offer.meter)
                task_group.start_soon(forward_stream, offer.stream, client, offer.meter, meter)

"""One node as a client sees it: its card, whether it answers, and connections for short requests.

Copies have a `Store` of their own, so that a lookup never queues behind them.
"""

import errno
from collections.abc import Callable

from kvferry.cluster.messages import Card, Meet, Met
from kvferry.errors import KVFerryError, PeerError, ProtocolError, TransferCancelledError
from kvferry.native.interrupts import Mutex, call_with_cleanup
from kvferry.native.tasks import register_cancel_callback
from kvferry.settings import Settings
from kvferry.transfer.address import Address
from kvferry.transfer.channel import Channel
from kvferry.transfer.dialing import dial
from kvferry.transfer.protocol import Message, Welcome

UNASKED = PeerError("It has not answered yet.")
_MAX_IDLE = 4


class Checkout:
    """Identifies one request to a node, which can then close that request's channels."""

    is_cancelled = False


class Node:
    """Thread-safe. `on_change` is called when it fails, returns, or shows another card."""

    def __init__(
        self,
        address: Address,
        cluster: str,
        settings: Settings,
        on_change: Callable[["Node"], None] = lambda _: None,
    ) -> None:
        self.address = address
        self.card: Card | None = None
        self.welcome: Welcome | None = None  # of the latest connection
        self.fault: KVFerryError | None = None  # why requests leave it out
        self._cluster, self._settings, self._on_change = cluster, settings, on_change
        self._idle: list[Channel] = []
        self._busy: dict[Channel, Checkout] = {}
        self._lock = Mutex()
        self.is_closed = False

    def acquire_channel(self, checkout: Checkout) -> Channel | None:
        """Returns an idle channel, if any. Call `close_channels` afterwards in every case."""
        with self._lock:
            while self._idle:
                channel = self._idle[-1]
                if channel.is_open_and_quiet():
                    self._busy[channel] = checkout
                    del self._idle[-1]
                    return channel
                channel.close()
                del self._idle[-1]
        return None

    def release_channel(self, channel: Channel) -> None:
        """Keeps a channel whose request has been answered, unless enough are idle."""
        with self._lock:
            if len(self._idle) < _MAX_IDLE and not self.is_closed:
                del self._busy[channel]
                self._idle.append(channel)

    def close_channels(self, checkout: Checkout) -> None:
        """Closes the channels of `checkout` that were not kept by `release_channel`."""
        with self._lock:
            for channel in self._get_channels(checkout):
                channel.close()
                del self._busy[channel]

    def prune(self) -> None:
        """Closes the idle connections that the node has dropped."""
        with self._lock:
            for channel in [idle for idle in self._idle if not idle.is_open_and_quiet()]:
                channel.close()
                self._idle.remove(channel)

    def ask[M: Message](self, request: Message, kind: type[M]) -> M | None:
        """None if the node is down, or turns out to be."""
        return None if self.fault else self._call(request, kind)

    def probe(self) -> None:
        """Brings the node back if it answers."""
        if (met := self._call(Meet(self._cluster), Met)) and (self.fault or self.card != met.card):
            self.card, self.fault = met.card, None
            self._on_change(self)

    def fail(self, error: KVFerryError) -> None:
        """Also ends the waits of other threads, so that they share this one's timeout."""
        if self.fault is not None and self.fault is not UNASKED:
            return
        fault = type(error)(str(error))  # the traceback of `error` would hold the caller's memory

        def record_fault() -> None:
            self.fault = fault
            self._interrupt()

        call_with_cleanup(record_fault, lambda: self._on_change(self))

    def close(self) -> None:
        self.is_closed = True
        self._interrupt()

    def _interrupt(self) -> None:
        with self._lock:
            for channel in self._busy:
                channel.interrupt()
            for channel in self._idle:
                channel.close()
            self._idle.clear()

    def _get_channels(self, checkout: Checkout) -> list[Channel]:
        return [channel for channel, owner in self._busy.items() if owner is checkout]

    def _cancel_request(self, checkout: Checkout) -> None:
        with self._lock:
            checkout.is_cancelled = True
            for channel in self._get_channels(checkout):
                channel.interrupt()

    def _call[M: Message](self, request: Message, kind: type[M]) -> M | None:
        checkout = Checkout()
        register_cancel_callback(lambda: self._cancel_request(checkout))

        def send_request() -> M:
            channel = self.acquire_channel(checkout) or self._dial(checkout)
            if checkout.is_cancelled:
                channel.interrupt()
            reply = channel.call(request, kind)
            self.release_channel(channel)
            return reply

        try:
            return call_with_cleanup(send_request, lambda: self.close_channels(checkout))
        except PeerError as error:
            if checkout.is_cancelled:
                raise TransferCancelledError(
                    f"The request to {self.address} was cancelled."
                ) from None
            self.fail(error)
            return None

    def _dial(self, checkout: Checkout) -> Channel:
        def watch(channel: Channel) -> None:
            with self._lock:
                self._busy[channel] = checkout
            if self.is_closed or checkout.is_cancelled:
                raise OSError(errno.ECANCELED, "this client is closed")

        channel, welcome = dial(self.address, self._settings, watch)
        # After a restart, another node may have this address.
        if not self.welcome or welcome.boot != self.welcome.boot:
            self._set_card(self._greet(channel))
        self.welcome = welcome
        return channel

    def _set_card(self, card: Card) -> None:
        def assign_card() -> None:
            self.card = card

        if self.fault:
            assign_card()
        elif card != self.card:
            call_with_cleanup(assign_card, lambda: self._on_change(self))

    def _greet(self, channel: Channel) -> Card:
        try:
            return channel.call(Meet(self._cluster), Met).card
        except ProtocolError:
            raise ProtocolError(
                f"{self.address} is not a node of the cluster {self._cluster!r}. "
                "Start it with the same address in --cluster."
            ) from None

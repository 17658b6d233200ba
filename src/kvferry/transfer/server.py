"""The listening half of an agent: a thread for each connection, so a stalled peer stalls alone."""

import contextlib
import ctypes
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.errors import KVFerryError, LimitError, PeerError, SettingsError
from kvferry.settings import Settings
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.traffic import Caller
from kvferry.transfer import handshake, protocol
from kvferry.transfer.address import Address, advertised
from kvferry.transfer.channel import Channel, close_on_fork, load_tls
from kvferry.transfer.leases import Lease, LeaseTable
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.listener import Listener, reject_unused_listener_settings
from kvferry.transfer.polling import Polling
from kvferry.transfer.protocol import Message, Welcome
from kvferry.transfer.ticket import MAX_ADDRESSES

MAX_CONNECTIONS = 4096
MAX_HANDSHAKES = 512  # at each address, so that strangers cannot use up the connections
_DRAIN_PAUSE_S = 0.005
_ACCEPT_RETRY_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Connection:
    channel: Channel
    leases: LeaseTable
    lease: Lease | None = None
    caller: Caller = field(default_factory=Caller)

    def use(self, lease_id: bytes | None) -> None:
        """A connection uses one lease at a time, and lets go of it when it closes."""
        previous, self.lease = self.lease, self.leases.attach(lease_id) if lease_id else None
        if previous:
            self.leases.detach(previous)


# A handler returns its reply, or None if it has answered already.
Handler = Callable[[Connection, Any], Message | None]


class Server:
    """Binds when it is made, and answers from `start` on."""

    def __init__(
        self, addresses: Sequence[Address], settings: Settings, arena: bytes | None = None
    ) -> None:
        if len(addresses) > MAX_ADDRESSES:
            raise SettingsError(f"Listen on at most {MAX_ADDRESSES - 1} addresses.")
        reject_unused_listener_settings(addresses, settings)
        if settings.tls:
            load_tls()
        with contextlib.ExitStack() as undo:
            self._listeners = [
                undo.enter_context(contextlib.closing(Listener(address, settings)))
                for address in addresses
            ]
            self._stop_signal = [
                undo.enter_context(close_on_fork(end)) for end in socket.socketpair()
            ]
            self.leases = LeaseTable()
            undo.pop_all()
        self.addresses = tuple(
            str(advertised(listener.address, settings.advertise_host))
            for listener in self._listeners
        )
        self.boot = os.urandom(16)
        self.name = handshake.process_name() + self.boot[:4].hex()
        self._settings = settings
        links = tuple(
            link for link in settings.links if link != "nixl" or not nixl.obstacle(settings)
        )
        self._notices = Notices(logger)
        self._boot_copy = ctypes.create_string_buffer(self.boot)
        self._welcome = Welcome(
            b"", self.name, self.boot, links, ctypes.addressof(self._boot_copy), arena
        )
        self._handlers: Mapping[type, Handler] = {}
        self._threads: dict[Connection, threading.Thread] = {}
        self._handshakes: dict[Listener, set[Connection]] = {key: set() for key in self._listeners}
        self._acceptor = threading.Thread(target=self._accept, name="kvferry-accept", daemon=True)

    @property
    def connection_count(self) -> int:
        return len(self._threads)

    @property
    def is_listening(self) -> bool:
        return self._acceptor.is_alive()

    def callers(self) -> list[Caller]:
        return [connection.caller for connection in self._threads.copy()]

    def start(self, handlers: Mapping[type, Handler]) -> None:
        """If no thread can start, closes the server, which frees its addresses, and raises."""
        self._handlers = handlers
        try:
            self._acceptor.start()
        except RuntimeError:
            self.close()
            raise

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._stop_signal[0], selectors.EVENT_READ)
            for listener in self._listeners:
                selector.register(listener.socket, selectors.EVENT_READ, listener)
            while True:
                try:
                    ready = [key.data for key, _ in selector.select()]
                    if not all(ready):  # the stop signal
                        return
                    for listener in ready:
                        self._admit(listener)
                except (OSError, RuntimeError, MemoryError) as error:  # out of some resource
                    self._notices.warn(f"Cannot accept on {', '.join(self.addresses)}: {error!r}")
                    time.sleep(_ACCEPT_RETRY_S)

    def _admit(self, listener: Listener) -> None:
        try:
            sock, _ = listener.socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        with contextlib.ExitStack() as undo:
            channel = Channel(undo.enter_context(sock), "the client", self._settings.timeout_s)
            handshakes = self._handshakes[listener]
            if len(self._threads) >= MAX_CONNECTIONS or len(handshakes) >= MAX_HANDSHAKES:
                _refuse(channel, LimitError("The server has too many connections. Retry later."))
                return
            connection = Connection(channel, self.leases)
            thread = self._threads[connection] = threading.Thread(
                target=self._serve, args=(connection, listener), name="kvferry-serve", daemon=True
            )
            handshakes.add(connection)
            undo.callback(self._forget, connection, listener)
            thread.start()
            undo.pop_all()

    def _serve(self, connection: Connection, listener: Listener) -> None:
        channel, kinds = connection.channel, tuple(self._handlers)
        try:
            handshake.admit(channel, listener.address, self._settings, self._welcome)
            self._handshakes[listener].discard(connection)
            polling, last_kind = Polling(channel.socket), None
            while True:
                has_arrived = channel.is_local and polling.after(last_kind)  # a network is too slow
                request = channel.receive(*kinds, patient=not has_arrived)
                self._answer(connection, request)
                last_kind = type(request)
                del request  # it may be large, and the next may be long in coming
        except KVFerryError as error:
            _refuse(channel, error)
        except Exception as error:  # noqa: BLE001 - it costs only this connection
            self._notices.crash("Serving a connection", error)
        finally:
            self._forget(connection, listener)

    def _answer(self, connection: Connection, request: Message) -> None:
        try:
            reply = self._handlers[type(request)](connection, request)
        except PeerError:
            raise
        except KVFerryError as error:
            reply = protocol.failure_of(error)
        if reply is not None:
            connection.channel.send(reply)

    def _forget(self, connection: Connection, listener: Listener) -> None:
        connection.channel.close()
        try:
            if connection.lease:
                self.leases.note_abandoned(connection.lease)
            connection.use(None)
        except Exception as error:  # noqa: BLE001 - the connection must still free its slot
            self._notices.crash("Freeing a connection's lease", error)
        self._handshakes[listener].discard(connection)
        del self._threads[connection]

    def drain(self, deadline: float) -> None:
        """Waits for the open leases to end, and for their last replies to go out."""
        while len(self.leases) and time.monotonic() < deadline:
            time.sleep(_DRAIN_PAUSE_S)
        threads = self._threads.copy()
        for connection in threads:
            connection.channel.interrupt(socket.SHUT_RD)
        while threads.keys() & self._threads.copy().keys() and time.monotonic() < deadline:
            time.sleep(_DRAIN_PAUSE_S)

    def close(self) -> None:
        """Revokes every lease, and returns once no thread touches their memory."""
        if self._acceptor.is_alive():
            self._stop_signal[1].send(b"x")
            self._acceptor.join()
        for listener in self._listeners:
            listener.close()
        for end in self._stop_signal:
            end.close()
        self.leases.close()
        threads = self._threads.copy()
        for connection in threads:
            connection.channel.interrupt()
        for thread in threads.values():
            thread.join()
        self._handlers = {}  # they refer to their owner, whose memory can now go at once


def _refuse(channel: Channel, error: KVFerryError) -> None:
    logger.debug("Closing a connection: %r", error)
    with contextlib.suppress(PeerError):
        channel.send(protocol.failure_of(error))

"""The port of a front for LMCache's clients, and its limit on connections."""

import contextlib
from collections.abc import Callable, Collection

from kvferry.errors import SettingsError
from kvferry.fronts.acceptor import Acceptor
from kvferry.fronts.limits import max_connections, notices
from kvferry.fronts.wire import Wire
from kvferry.settings import Settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import is_loopback, parse_host_port
from kvferry.transfer.channel import Channel
from kvferry.transfer.listener import Listener


class Port:
    """Listens where the setting `name` says. `serve` gets each connection and its peer's IP.

    `lacks` names the guard that is missing, if any. The port must then be on loopback.
    """

    def __init__(
        self, name: str, store: StoreServer, serve: Callable[[Wire, str], None], lacks: str | None
    ) -> None:
        settings, self._events = store.settings, store.tiers.front_events
        address = parse_host_port(getattr(settings, name), name)
        with contextlib.suppress(OSError):  # the listener reports a host that is unknown
            if lacks and not is_loopback(address.resolve()[0][1][0]):
                raise SettingsError(f"--{name} is open beyond loopback, so it needs {lacks}")
        self._serve = serve
        listener = Listener(address, Settings(), needs_token=bool(lacks))
        self._listen_address = listener.address
        acceptor = Acceptor(
            name, listener, settings.timeout_s, self._admit_client, self._serve_client
        )
        self.address = acceptor.address
        self.close = acceptor.close

    def _admit_client(self, open_channels: Collection[Channel]) -> bool:
        limit = max_connections()
        if len(open_channels) < limit:
            return True
        self._events["refused"] += 1
        notices.warn(f"Refusing a client: {self._listen_address} has {limit:,} connections.")
        return False

    def _serve_client(self, channel: Channel, ip: str) -> None:
        channel.tune_for_loopback()
        try:
            self._serve(Wire(channel), ip)
        except (BlockingIOError, TimeoutError):
            notices.warn(f"Dropping the client at {ip}, which stalled for {channel.timeout_s:g} s.")

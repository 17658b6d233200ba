"""Stopping a transfer from another thread, wherever it is blocked."""

from kvferry.errors import TransferCancelledError
from kvferry.memory.parallel import Control
from kvferry.native.interrupts import Mutex
from kvferry.transfer.channel import Channel


class Abort:
    def __init__(self) -> None:
        self.control = Control()
        self.requested = False
        self._channels: list[Channel] = []
        self._lock = Mutex()

    def request(self) -> None:
        with self._lock:
            self.requested = True
            self.control.stop()
            for channel in self._channels:
                channel.interrupt()

    def check(self) -> None:
        if self.requested:
            raise TransferCancelledError("The transfer was cancelled. Its blocks are not loaded.")

    def watch(self, channel: Channel) -> None:
        with self._lock:
            self._channels.append(channel)
            if self.requested:
                channel.interrupt()

    def unwatch(self) -> None:
        """After this, a late request cannot reach connections that others now use."""
        with self._lock:
            self._channels.clear()

    def close_watched(self) -> None:
        """Closes the watched channels, including any whose handshake did not finish."""
        with self._lock:
            for channel in self._channels:
                channel.close()
            self._channels.clear()

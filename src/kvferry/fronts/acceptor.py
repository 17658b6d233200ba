"""The accept loop of every front: a thread for each connection, so clients stall separately."""

import contextlib
import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Collection

from kvferry.fronts.limits import notices
from kvferry.transfer.channel import Channel, close_on_fork
from kvferry.transfer.listener import Listener

_ACCEPT_RETRY_S = 0.5

logger = logging.getLogger(__name__)


class Acceptor:
    """Accepts connections until it is closed. An error costs at most one connection.

    It owns `listener`. `admit` gets the open channels, oldest first, and returns whether to add
    another. `serve` gets each admitted channel and its peer's IP, on that channel's own thread.
    """

    def __init__(
        self,
        name: str,
        listener: Listener,
        timeout_s: float,
        admit: Callable[[Collection[Channel]], bool],
        serve: Callable[[Channel, str], None],
    ) -> None:
        self.address = str(listener.address).removeprefix("tcp://")
        self._name = name
        self._listener = listener
        self._timeout_s = timeout_s
        self._admit = admit
        self._serve = serve
        self._threads: dict[Channel, threading.Thread] = {}
        self._accept_thread = threading.Thread(
            target=self._accept_connections, name=f"kvferry-{name}", daemon=True
        )
        with contextlib.ExitStack() as stack:
            stack.callback(listener.close)
            self._stop_receiver, self._stop_sender = (
                stack.enter_context(close_on_fork(end)) for end in socket.socketpair()
            )
            self._accept_thread.start()
            self._sockets = stack.pop_all()

    def _accept_connections(self) -> None:
        poller = select.poll()
        poller.register(self._listener.socket, select.POLLIN)
        poller.register(self._stop_receiver, select.POLLIN)
        while True:
            try:
                if self._stop_receiver.fileno() in dict(poller.poll()):
                    return
                self._accept_connection()
            except (BlockingIOError, ConnectionError):  # the client has already disconnected
                pass
            except Exception as error:  # noqa: BLE001 - such as EMFILE, or a failed thread start
                notices.warn(f"Cannot accept on {self.address}: {error!r}")
                time.sleep(_ACCEPT_RETRY_S)

    def _accept_connection(self) -> None:
        sock, peer = self._listener.socket.accept()
        with contextlib.ExitStack() as undo:
            channel = Channel(undo.enter_context(sock), "the client", self._timeout_s)
            if not self._admit(self._threads):
                return
            thread = threading.Thread(
                target=self._serve_connection,
                args=(channel, peer[0]),
                name=f"kvferry-{self._name}",
                daemon=True,
            )
            self._threads[channel] = thread
            undo.callback(self._threads.pop, channel)
            thread.start()
            undo.pop_all()

    def _serve_connection(self, channel: Channel, ip: str) -> None:
        try:
            self._serve(channel, ip)
        except OSError as error:
            logger.debug("The client at %s has gone: %r", ip, error)
        except Exception as error:  # noqa: BLE001 - the other clients go on
            notices.crash(f"Serving --{self._name}", error)
        finally:
            channel.close()
            del self._threads[channel]

    def close(self) -> None:
        """Interrupt every connection, and return once their threads have ended."""
        if self._accept_thread.is_alive():
            self._stop_sender.send(b"x")
            self._accept_thread.join()
        self._sockets.close()
        threads = self._threads.copy()
        for channel in threads:
            channel.interrupt()
        for thread in threads.values():
            thread.join()

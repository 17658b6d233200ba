"""An arena that one user's processes find by name, and that lasts until the last of them leaves.

Every member holds the arena and the same listening socket, and hands both to newcomers. So none
of them is a server, any may die, and the kernel frees the name together with the memory.
"""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from blake3 import blake3

from kvferry.errors import AddressInUseError, AuthError, PeerError
from kvferry.memory.arena import Arena, Mapping, map_received
from kvferry.settings import Settings
from kvferry.transfer.channel import NO_SIGNAL, Channel, close_on_fork, timeout_error
from kvferry.transfer.handshake import peer_credentials
from kvferry.transfer.listener import Listener, private_address

_RETRY_S = 0.002


class Commons:
    memory: Mapping

    def __init__(self, name: str, settings: Settings, create: Callable[[], Arena]) -> None:
        self._address = private_address(blake3(f"{os.geteuid()} {name}".encode()).digest(16))
        self._settings = settings
        deadline = time.monotonic() + settings.timeout_s
        while not (self._join() or self._found(create)):
            if time.monotonic() > deadline:
                raise timeout_error(str(self._address), settings.timeout_s)
            time.sleep(_RETRY_S)
        # A member that kept the socket without a thread would leave every newcomer waiting.
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, self._fd)
            undo.enter_context(self._listener).setblocking(False)
            self._stop, stopped = (
                undo.enter_context(close_on_fork(end)) for end in socket.socketpair()
            )
            self._thread = threading.Thread(
                target=self._welcome, args=(stopped,), name="kvferry-commons", daemon=True
            )
            self._thread.start()
            undo.pop_all()

    def close(self) -> None:
        """The memory stays mapped until this object dies, since another thread may be using it."""
        self._stop.close()
        if self._thread is not threading.current_thread():  # the collector may run on any thread
            self._thread.join(self._settings.timeout_s)

    def _found(self, create: Callable[[], Arena]) -> bool:
        arena = create()
        try:
            self._listener = Listener(self._address, self._settings).socket
        except AddressInUseError:
            return False
        assert arena.fd is not None
        try:
            self.memory, self._fd = arena, os.dup(arena.fd)
        except OSError:
            self._listener.close()
            raise
        return True

    def _join(self) -> bool:
        fds: list[int] = []
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                channel = Channel(sock, str(self._address), self._settings.timeout_s)
                sock.connect(self._address.resolve()[0][1])
                if not _is_this_user(channel):
                    raise AuthError(f"Another user holds {self._address}. Set another namespace.")
                sock.settimeout(self._settings.timeout_s)
                fds = socket.recv_fds(sock, 1, 2)[1]
            if len(fds) != 2:
                return False
            self.memory = map_received(fds[0], writable=True)
            for fd in fds:
                os.set_inheritable(fd, False)
            self._listener, self._fd = close_on_fork(socket.socket(fileno=fds.pop())), fds.pop()
            return True
        except AuthError:
            raise
        except (ConnectionError, TimeoutError):  # there is no member, or none that answers
            return False
        except OSError as error:
            raise PeerError(f"Cannot join the processes at {self._address}: {error}") from None
        finally:
            for fd in fds:
                os.close(fd)

    def _welcome(self, stopped: socket.socket) -> None:
        poller = select.poll()
        for sock in stopped, self._listener:
            poller.register(sock, select.POLLIN)
        with stopped, self._listener:
            while stopped.fileno() not in dict(poller.poll()):
                try:
                    self._hand_over(self._listener.accept()[0])
                except OSError:  # another member was quicker, or there is no descriptor to spare
                    time.sleep(_RETRY_S)
        os.close(self._fd)

    def _hand_over(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(ConnectionError):
            if _is_this_user(Channel(sock, "a newcomer", self._settings.timeout_s)):
                socket.send_fds(sock, [b"\0"], [self._fd, self._listener.fileno()], NO_SIGNAL)


def _is_this_user(channel: Channel) -> bool:
    """An abstract socket has no file whose permissions could see to this."""
    return peer_credentials(channel)[1] == os.geteuid()

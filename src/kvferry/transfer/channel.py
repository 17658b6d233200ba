"""A connection that carries frames, and gives up on a peer that stalls."""

import contextlib
import ctypes
import errno
import importlib
import mmap
import os
import resource
import select
import socket
import struct
import time
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from kvferry.errors import KVFerryError, PeerError, PeerTimeoutError, SettingsError
from kvferry.native.interrupts import Mutex
from kvferry.settings import KIB, MIB
from kvferry.transfer import protocol
from kvferry.transfer.address import is_loopback
from kvferry.transfer.polling import Spin
from kvferry.transfer.protocol import HEADER, MAX_FRAME_BYTES, Failure, Message, Working

if TYPE_CHECKING:
    from kvferry.transfer.tls import Tls

NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_PEEK = int(socket.MSG_PEEK)
_LOOPBACK_BUFFER_BYTES = 512 * KIB

# Calls that cannot block keep the GIL, since taking it back from a busy thread costs 5 ms.
_libc = ctypes.PyDLL(None, use_errno=True)
for _function in (_libc.send, _libc.recv):
    _function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _function.restype = ctypes.c_ssize_t

# The threads that one call has working at once. Spinning would keep the GIL from the others.
threads_in_call = ContextVar("threads_in_call", default=1)

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """A forked child's copy of a socket would hide this process's death from its peers."""
    _sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def allow_more_files() -> None:
    """The usual soft limit of 1,024 is there only for programs that call select."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def timeout_error(peer: str, timeout_s: float) -> PeerTimeoutError:
    return PeerTimeoutError(
        f"{peer} made no progress for {timeout_s:g} s. "
        "Check that it is not frozen or cut off, or raise timeout_s."
    )


def load_tls() -> "type[Tls]":
    try:
        return importlib.import_module("kvferry.transfer.tls").Tls  # type: ignore[no-any-return]
    except OSError as error:
        raise SettingsError(f"tls needs OpenSSL 3: {error}. Install it, as libssl3.") from None


class Channel:
    """One thread uses a channel at a time. Any thread may `interrupt` it."""

    def __init__(self, sock: socket.socket, label: str, timeout_s: float) -> None:
        self.socket = close_on_fork(sock)
        self.label = label
        self.timeout_s = timeout_s
        self.is_local = sock.family == socket.AF_UNIX
        self.poll_s = 0.0  # how long to spin for a message before sleeping
        self._spin = Spin()
        self.tls: Tls | None = None
        self._peeked = ctypes.create_string_buffer(1)
        self._closing = Mutex()
        # Native threads block on the socket itself, so the kernel has to know the timeout.
        sock.settimeout(None)
        timeval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            sock.setsockopt(socket.SOL_SOCKET, option, timeval)
        if self.is_local:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
        else:
            _tune_tcp(sock)

    def is_on_this_host(self) -> bool:
        """Whether it is a Unix or loopback connection. Raises PeerError if it has been reset."""
        try:
            return self.is_local or is_loopback(self.socket.getpeername()[0])
        except OSError as error:
            raise self.explain(error) from None

    def tune_for_loopback(self) -> None:
        """With no network to pace for, a small send buffer stays in the CPU's cache."""
        with contextlib.suppress(OSError, AttributeError):  # not every system has these
            if not self.is_local and self.is_on_this_host():
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOOPBACK_BUFFER_BYTES)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def encrypt(self, key: bytes, *, is_client: bool) -> None:
        """From now on everything goes through TLS."""
        deadline = time.monotonic() + self.timeout_s
        try:
            self.tls = load_tls()(
                self.socket,
                key,
                lambda event: self._wait(event, max(0, deadline - time.monotonic())),
                is_client=is_client,
                timeout_s=self.timeout_s,
            )
        except OSError as error:
            raise self.explain(error) from None

    def send(self, message: Message, fd: int | None = None) -> None:
        frame = protocol.encode_frame(message)
        try:
            sent = 0 if fd is None else socket.send_fds(self.socket, [frame], [fd], NO_SIGNAL)
            self._move(select.POLLOUT, frame, sent)
        except OSError as error:
            raise self.explain(error) from None

    def receive(
        self,
        *kinds: type,
        limit: int = MAX_FRAME_BYTES,
        fds: list[int] | None = None,
        patient: bool = False,
    ) -> Any:
        """The next message, which must be of one of `kinds`.

        A descriptor sent with it joins `fds`. If `patient`, the timeout starts at its first byte.
        """
        try:
            header = self._await_header(fds, patient)
            length = protocol.body_length(header, limit)
            # A mapping takes memory only as bytes arrive, whatever length was announced.
            body = bytearray(length) if length <= MIB else mmap.mmap(-1, length, mmap.MAP_PRIVATE)
            self._move(select.POLLIN, body, 0)
        except KVFerryError:
            raise
        except OSError as error:
            raise self.explain(error) from None
        return protocol.decode(body, *kinds)

    def _await_header(self, fds: list[int] | None, patient: bool) -> bytearray:
        header, have = bytearray(HEADER.size), 0
        if self.poll_s and threads_in_call.get() == 1:
            self._spin.until(lambda: not self.is_open_and_quiet(), self.poll_s)
        if fds is not None or (patient and not (self.tls and self.tls.has_unread())):
            self._wait(select.POLLIN, None if patient else self.timeout_s)
        if fds is not None:
            header[:1], received, _, _ = socket.recv_fds(self.socket, 1, 1)
            header, have = header.ljust(HEADER.size), 1
            fds += received
        self._move(select.POLLIN, header, have)
        return header

    def _move(self, event: int, buffer: Any, done: int) -> None:
        """Sends or fills the rest of `buffer`. Each MiB of it has to pass within the timeout."""
        deadline, deadline_set_at = 0.0, -MIB
        while done < len(buffer):
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer, done))
            if (count := self._try(event, address, len(buffer) - done)) > 0:
                done += count
            else:
                if done - deadline_set_at >= MIB:
                    deadline, deadline_set_at = time.monotonic() + self.timeout_s, done
                self._wait(-count, max(0, deadline - time.monotonic()))

    def _try(self, event: int, address: int, nbytes: int) -> int:
        """The bytes that moved at once, or minus the event to wait for."""
        if self.tls:
            return self.tls.move(event, address, nbytes)
        call = _libc.send if event == select.POLLOUT else _libc.recv
        count: int = call(self.socket.fileno(), address, nbytes, _DONT_WAIT | NO_SIGNAL)
        if count == 0:
            raise OSError(errno.ECONNRESET, "it closed the connection")
        if count < 0 and (code := ctypes.get_errno()) != errno.EAGAIN:
            raise OSError(code, os.strerror(code))
        return count if count > 0 else -event

    def _wait(self, event: int, timeout_s: float | None) -> None:
        """Unlike a socket's own timeout, poll's does not start again after a signal."""
        poller = select.poll()
        poller.register(self.socket, event)
        if not poller.poll(None if timeout_s is None else timeout_s * 1000):
            raise TimeoutError

    def expect[M: Message](self, kind: type[M], **options: Any) -> M:
        """The reply to a request. Raises the peer's error if it refused."""
        while isinstance(reply := self.receive(kind, Failure, Working, **options), Working):
            pass
        if isinstance(reply, Failure):
            raise protocol.error_of(reply)
        return cast(M, reply)

    def call[M: Message](self, request: Message, kind: type[M], **options: Any) -> M:
        self.send(request)
        return self.expect(kind, **options)

    def explain(self, error: OSError) -> PeerError:
        if isinstance(error, BlockingIOError | TimeoutError):
            return timeout_error(self.label, self.timeout_s)
        return PeerError(f"Lost {self.label}: {error.strerror}. Check that it is still running.")

    def is_open_and_quiet(self) -> bool:
        """Whether an idle connection can still be used."""
        peeked: int = _libc.recv(self.socket.fileno(), self._peeked, 1, _DONT_WAIT | _PEEK)
        is_quiet = peeked < 0 and ctypes.get_errno() == errno.EAGAIN
        return is_quiet and not (self.tls and self.tls.has_unread())

    def interrupt(self, how: int = socket.SHUT_RDWR) -> None:
        """Makes every call on this channel fail at once, on both sides; or only our receiving."""
        with self._closing, contextlib.suppress(OSError):
            self.socket.shutdown(how)

    def close(self) -> None:
        with self._closing:
            self.tls = None  # it knows the descriptor by its number
            self.socket.close()


def _tune_tcp(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanished is noticed within a minute, with no traffic of ours.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

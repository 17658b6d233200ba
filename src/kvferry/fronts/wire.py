"""A client's connection as a stream of bytes, which go straight to and from the store's memory."""

import fcntl
import socket
import sys
import termios
import time
from collections.abc import Callable, Iterable, Sequence

from kvferry.errors import ProtocolError
from kvferry.native.libc import IOV_MAX
from kvferry.settings import KIB, MIB
from kvferry.transfer.channel import NO_SIGNAL, Channel
from kvferry.transfer.polling import Polling

Views = list[memoryview]

_READ_AHEAD_BYTES = KIB  # a command's words fit, and little of its value is copied twice
_WAIT_ALL = int(socket.MSG_WAITALL)
_DISCARDED = memoryview(bytearray(256 * KIB))  # never read, so all threads may share it


def cut(views: Views, start: int, stop: int) -> Views:
    """The bytes from `start` to `stop` of the stream that `views` form."""
    kept = []
    for view in views:
        if start < len(view) and stop > max(start, 0):
            kept.append(view[max(start, 0) : stop])
        start, stop = start - len(view), stop - len(view)
    return kept


def scatter(parts: Iterable[memoryview | bytes], views: Views) -> None:
    """Copies one stream over another that is as long."""
    targets, target = iter(views), memoryview(b"")
    for part in map(_view, parts):
        while len(part) > len(target):
            if len(target):
                target[:], part = part[: len(target)], part[len(target) :]
            target = next(targets)
        if len(part):
            target[: len(part)], target = part, target[len(part) :]


def _view(data: memoryview | bytes) -> memoryview:
    return memoryview(data)


class Wire:
    """Raises OSError once the client has gone, or has stalled for the channel's timeout."""

    def __init__(self, channel: Channel) -> None:
        self._socket, self._timeout_s = channel.socket, channel.timeout_s
        self._unread = b""
        self._renew_patience()
        self._polling = Polling(self._socket)

    def await_request(self, last_kind: object) -> None:
        """Between requests a client may be silent for as long as it likes."""
        if not self._unread and not self._polling.after(last_kind):
            self._polling.sleep()
        self._renew_patience()

    def has_arrived(self, nbytes: int) -> bool:
        """Whether reading that much would not wait."""
        queued = fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4))
        return len(self._unread) + int.from_bytes(queued, sys.byteorder) >= nbytes

    def expect(self, end: bytes) -> None:
        if end and self.read(len(end)) != end:
            raise ProtocolError("a word is not of the length that was announced")

    def read_line(self, limit: int) -> bytes:
        """Without its CRLF."""
        while (end := self._unread.find(b"\r\n", 0, limit + 2)) < 0:
            if len(self._unread) >= limit + 2:
                raise ProtocolError(f"a line is longer than {limit} bytes")
            self._timed(self._read_ahead)
        line, self._unread = self._unread[:end], self._unread[end + 2 :]
        return line

    def read(self, nbytes: int) -> bytes:
        if nbytes > len(self._unread):
            self.fill([memoryview(data := bytearray(nbytes))])
            return bytes(data)
        taken, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return taken

    def fill(self, views: Views) -> None:
        for index, view in enumerate(views):
            if (have := len(self._unread)) < len(view):
                view[:have], self._unread = self._unread, b""
                self._move(self._receive, [view[have:], *views[index + 1 :]])
                return
            view[:] = self.read(len(view))

    def skip(self, nbytes: int) -> None:
        whole, rest = divmod(nbytes, len(_DISCARDED))
        self.fill([_DISCARDED] * whole + [_DISCARDED[:rest]])

    def send(self, *parts: memoryview | bytes) -> None:
        self._move(self._send, list(map(_view, parts)))

    def _read_ahead(self) -> int:
        if not (data := self._socket.recv(_READ_AHEAD_BYTES)):
            raise ConnectionResetError
        self._unread += data
        return len(data)

    def _receive(self, views: Sequence[memoryview]) -> int:
        if not (count := self._socket.recvmsg_into(views, 0, _WAIT_ALL)[0]):
            raise ConnectionResetError
        return count

    def _send(self, views: Sequence[memoryview]) -> int:
        return self._socket.sendmsg(views, (), NO_SIGNAL)

    def _move(self, call: Callable[[Views], int], views: Views) -> None:
        first = 0
        while True:
            count = self._timed(call, views[first : first + IOV_MAX])
            while count >= len(views[first]):
                count, first = count - len(views[first]), first + 1
                if first == len(views):
                    return
            views[first] = views[first][count:]

    def _timed(self, call: Callable[..., int], *arguments: Views) -> int:
        """Each MiB of a request and its reply has the timeout, so a trickle counts as a stall."""
        if self._waited_s > self._timeout_s:
            raise TimeoutError
        began = time.monotonic()
        count = call(*arguments)
        self._moved_bytes += count
        self._waited_s += time.monotonic() - began
        if self._moved_bytes >= MIB:
            self._renew_patience()
        return count

    def _renew_patience(self) -> None:
        self._moved_bytes, self._waited_s = 0, 0.0

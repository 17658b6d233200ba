"""Reading a RESP request a word at a time, so that a value can go straight into the store.

A parser that returns whole requests would hold any length that is sent, and copy it twice.
"""

from kvferry.errors import ProtocolError
from kvferry.fronts.limits import MAX_LENGTH
from kvferry.fronts.wire import Wire
from kvferry.settings import KIB

CRLF = b"\r\n"
MAX_WORDS = 16_384
MAX_WORD_BYTES = 64 * KIB  # for anything but a value
MAX_REQUEST_BYTES = 1024 * KIB  # likewise

_MAX_LINE_BYTES = 16


def _number(line: bytes, mark: bytes, limit: int) -> int:
    if line[:1] != mark or not line[1:].isdigit():
        # Not the line itself, which may be an inline AUTH.
        raise ProtocolError(f"expected {mark.decode()} and a number; inline commands do not work")
    if (number := int(line[1:])) > limit:
        raise ProtocolError(f"the length {number:,} is over the limit of {limit:,}")
    return number


class Request:
    """`name` is in capitals, and empty if the request is. `left` words are still to be read."""

    def __init__(
        self, wire: Wire, max_bytes: int = MAX_REQUEST_BYTES, *, has_values: bool = True
    ) -> None:
        self._wire, self._bytes_left, self._has_values = wire, max_bytes, has_values
        line = wire.read_line(_MAX_LINE_BYTES)
        # Health checks send a bare PING. Other bare commands could come from a web page's POST.
        if line.upper() in (b"", b"PING"):
            self.name, self.left = line.upper(), 0
        else:
            self.left = _number(line, b"*", MAX_WORDS)
            self.name = self.word().upper() if self.left else b""

    def length(self, limit: int = MAX_LENGTH) -> int:
        """Starts on the next word. The caller reads that many bytes, and a CRLF."""
        self.left -= 1
        return _number(self._wire.read_line(_MAX_LINE_BYTES), b"$", limit)

    def word(self) -> bytes:
        word = self._wire.read(self.length(min(MAX_WORD_BYTES, self._bytes_left)))
        self._bytes_left -= len(word)
        self._wire.expect(CRLF)
        return word

    def words(self) -> list[bytes]:
        return [self.word() for _ in range(self.left)]

    def discard(self) -> None:
        if not self._has_values:
            self.words()
        while self.left:
            self._wire.skip(self.length())
            self._wire.expect(CRLF)

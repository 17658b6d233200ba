"""Lossless compression for a slow `tcp` link, used only while it measures faster.

A 16-bit number's high byte is mostly its exponent, which varies little, and its low byte is noise.
So even and odd bytes go apart before zstd sees them.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvferry.errors import ProtocolError
from kvferry.kv.pairing import cut
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.native.jit import BOOL, BYTES, Bytes, array, kernel
from kvferry.settings import KIB, MIB

CHUNK_BYTES = 256 * KIB
MIN_BYTES = MIB  # the time of a smaller transfer says little about the link

_LENGTH = struct.Struct("<I")
_MAX_FRAME_BYTES = CHUNK_BYTES + 4 * KIB
_FAST_BYTES_PER_S = 1e9  # no codec keeps up with such a link
_RETRY_EVERY, _MARGIN, _NEW_WEIGHT = 16, 1.03, 0.3

Move = Callable[[Spans], None]


class Pace:
    """The rates to or from one peer, plain and packed."""

    def __init__(self) -> None:
        self._rates: dict[bool, float] = {}
        self._count = 0

    def should_pack(self, nbytes: int) -> bool:
        plain, packed = self._rates.get(False, _FAST_BYTES_PER_S), self._rates.get(True)
        if nbytes < MIN_BYTES or plain >= _FAST_BYTES_PER_S:
            return False
        self._count += 1
        # Now and then the slower way gets a turn, since both the link and the data change.
        return packed is None or (packed > _MARGIN * plain) == bool(self._count % _RETRY_EVERY)

    def note(self, is_packed: bool, nbytes: int, seconds: float) -> None:
        if nbytes >= MIN_BYTES:
            rate = nbytes / seconds
            self._rates[is_packed] = rate + (1 - _NEW_WEIGHT) * (
                self._rates.get(is_packed, rate) - rate
            )


def send(spans: Spans, send_bytes: Move) -> None:
    import zstandard

    # Real KV has almost no repeats, so the search for them is as slight as it can be.
    options = {"hash_log": 6, "min_match": 7, "strategy": zstandard.STRATEGY_FAST}
    parameters = zstandard.ZstdCompressionParameters(**options)
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    for piece, plain, planes in _chunks(spans):
        copy(piece, _span_of(plain), Control())
        _shuffle(plain, planes, False)
        frame = compressor.compress(planes.data)
        message = np.frombuffer(_LENGTH.pack(len(frame)) + frame, np.uint8)
        send_bytes(_span_of(message))


def receive(spans: Spans, receive_bytes: Move) -> None:
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(), np.empty(_MAX_FRAME_BYTES, np.uint8)
    for piece, plain, _ in _chunks(spans):
        receive_bytes(_span_of(frame[: _LENGTH.size]))
        (length,) = _LENGTH.unpack_from(frame.data)
        try:
            if not 0 < length <= len(frame):
                raise zstandard.ZstdError(f"it has {length} bytes")
            receive_bytes(_span_of(frame[:length]))
            if zstandard.frame_content_size(frame[:length].data) != len(plain):
                raise zstandard.ZstdError("it is of another size")
            planes = np.frombuffer(decompressor.decompress(frame[:length].data), np.uint8)
        except zstandard.ZstdError as error:
            raise ProtocolError(f"The peer sent a bad compressed chunk: {error}.") from None
        _shuffle(planes, plain, True)
        copy(_span_of(plain), piece, Control())


def _chunks(spans: Spans) -> Iterator[tuple[Spans, Bytes, Bytes]]:
    """Each with two buffers of its size."""
    one, other = np.empty((2, CHUNK_BYTES), np.uint8)
    for start in range(0, total_bytes(spans), CHUNK_BYTES):
        piece = cut(spans, start, start + CHUNK_BYTES)
        yield piece, one[: total_bytes(piece)], other[: total_bytes(piece)]


def _span_of(buffer: Any) -> Spans:
    return np.array([[buffer.ctypes.data, len(buffer)]], np.int64)


@kernel(BYTES, array(np.uint8, writable=True), BOOL)
def _shuffle(source: Bytes, target: Bytes, is_undoing: bool) -> None:
    pairs = len(source) // 2
    if is_undoing:
        low, high = source[:pairs], source[pairs:]
        for index in range(pairs):
            target[2 * index], target[2 * index + 1] = low[index], high[index]
    else:
        evens, odds = target[:pairs], target[pairs:]
        for index in range(pairs):
            evens[index], odds[index] = source[2 * index], source[2 * index + 1]
    if len(source) % 2:
        target[-1] = source[-1]

"""Rows: the memory that a batch of store entries comes from or goes to."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import LayoutError
from kvferry.kv.plan import Stream, locate, place
from kvferry.kv.spans import ADDRESS, END, Spans, join, keep_rows, total_bytes
from kvferry.memory.buffers import Buffer, as_buffer
from kvferry.memory.pages import Pages, as_pages
from kvferry.memory.sites import Located, Site, site_of
from kvferry.native.jit import Ints


class Rows(NamedTuple):
    spans: Spans  # every row, one after another
    sizes: Ints
    writable: bool
    owner: object  # keeps the memory alive
    site: Site = None

    def kept(self, sizes: Ints) -> Located:
        """The first `sizes` bytes of each row."""
        return Located(keep_rows(self.spans, self.sizes, sizes), self.site)

    def select(self, flags: NDArray[np.bool_]) -> "Rows":
        spans = keep_rows(self.spans, self.sizes, self.sizes * flags)
        return self._replace(spans=spans, sizes=self.sizes[flags])


def as_rows(rows: Any, count: int) -> Rows:
    """`count` rows: as they are, axis 0 of an array or tensor, or a list of any buffers."""
    if isinstance(rows, bytes | bytearray):
        raise LayoutError("Pass a list of values, one for each key. For one value, write [value].")
    if isinstance(rows, Rows):
        _require_count(len(rows.sizes), count)
        return rows
    if isinstance(rows, list | tuple) and not isinstance(rows, Buffer):
        _require_count(len(rows), count)
        if set(map(type, rows)) == {bytes}:
            return _bytes_rows(tuple(rows))
        return _buffer_rows([as_buffer(row) for row in rows])
    buffer = as_buffer(rows)
    view = buffer.view
    _require_count(view.shape[0] if view.ndim else 0, count)
    if not buffer.is_contiguous:
        pages = as_pages(buffer)
        return stream_rows(pages, np.arange(count), Stream(pages.layout.shard, 0, count, 1))
    spans = join(np.array([buffer.address]), np.array([view.nbytes]))
    # Not np.full, which would let go of the GIL.
    sizes = np.frombuffer(np.int64(view.nbytes // max(count, 1)).tobytes() * count, np.int64)
    return Rows(spans, sizes, buffer.writable, view, site_of([buffer]))


def _require_count(rows: int, keys: int) -> None:
    if rows != keys:
        raise LayoutError(f"There are {keys:,} keys and {rows:,} rows. Give one row a key.")


def stream_rows(pages: Pages, blocks: Ints, stream: Stream) -> Rows:
    """A row for each chunk of a stream that starts where a chunk does."""
    spans = locate(place(pages.layout, blocks), pages.bases, stream)
    tokens, row_tokens = stream.stop_token - stream.start_token, stream.chunk_tokens
    token_bytes = total_bytes(spans) // max(tokens, 1)
    sizes = np.full(-(-tokens // row_tokens), row_tokens * token_bytes, np.int64)
    if partial := tokens % row_tokens:
        sizes[-1] = partial * token_bytes
    return Rows(spans, sizes, pages.writable, pages, pages.site)


def blank_bytes(sizes: Ints) -> tuple[list[bytes], Rows]:
    """New bytes objects, to be filled through the rows before anyone else sees them."""
    values = [bytes(size) if size > 0 else b"" for size in sizes.tolist()]
    return values, _bytes_rows(tuple(values))._replace(writable=True)


def _bytes_rows(values: tuple[bytes, ...]) -> Rows:
    addresses = np.frombuffer(memoryview((ctypes.c_char_p * len(values))(*values)), np.int64)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    return Rows(join(addresses, sizes), sizes, False, values)


def _buffer_rows(buffers: list[Buffer]) -> Rows:
    sizes = np.array([buffer.view.nbytes for buffer in buffers], np.int64)
    if all(buffer.is_contiguous for buffer in buffers):
        spans = join(np.array([buffer.address for buffer in buffers], np.int64), sizes)
    else:
        parts = [as_rows(each._replace(view=each.view[np.newaxis]), 1).spans for each in buffers]
        addresses = np.concatenate([part[:, ADDRESS] for part in parts])
        lengths = np.concatenate([np.diff(part[:, END], prepend=0) for part in parts])
        spans = join(addresses, lengths)
    writable = all(buffer.writable for buffer in buffers)
    return Rows(spans, sizes, writable, buffers, site_of(buffers))

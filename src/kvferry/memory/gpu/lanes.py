"""A side stream, which turns a plan into a few launches."""

import ctypes
from collections import deque

import numpy as np

from kvferry.errors import DeviceError
from kvferry.kv.pairing import SOURCE, Copies, is_aligned, pair, split
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory.gpu import driver, kernels
from kvferry.memory.gpu.context import Context, Event
from kvferry.memory.gpu.kernels import ALIGNED_TILES, BYTE_TILE, VECTOR_BYTES, Tile
from kvferry.memory.parallel import Control
from kvferry.native.jit import Ints
from kvferry.settings import GIB, KIB

# vLLM measured both on an H100: a dozen programs fill PCIe, and from 28 KiB a piece DMA is faster.
HOST_PROGRAMS = 12
MIN_DMA_PIECE_BYTES = 28 * KIB

_PROGRAMS_PER_PROCESSOR = 4
_TABLE_ROWS = 1 << 15
_TABLE_BYTES = _TABLE_ROWS * 3 * 8
_ZERO_BYTES = ALIGNED_TILES[0].width_bytes
_LAUNCH_BYTES = GIB
_QUEUED_LAUNCHES = 2  # enough to keep the stream busy, and all that a cancellation waits for


class Lane:
    """One thread uses it at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        processors = context.attribute(driver.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self._all_programs = processors * _PROGRAMS_PER_PROCESSOR
        self._queued: deque[tuple[Event, Copies]] = deque()  # each keeps its table alive
        with context.current():
            # Not one of torch's, which are pooled and so could be the engine's own.
            self._stream = driver.ask("cuStreamCreate", driver.STREAM_NON_BLOCKING)
            self._table = driver.ask("cuMemAlloc_v2", _TABLE_BYTES + _ZERO_BYTES)
            self._zeros = self._table + _TABLE_BYTES
            driver.call("cuMemsetD8Async", self._zeros, 0, _ZERO_BYTES, self._stream)

    def compile(self) -> None:
        with self._context.current():
            for tile in (*ALIGNED_TILES, BYTE_TILE):
                kernels.launch_copy(self._context.index, self._stream, self._table, 0, tile, 1)

    def copy_with_host(self, source: Spans, target: Spans, edges: Ints, control: Control) -> Event:
        """One side is pinned host memory. `edges` are where either side's allocations end."""
        is_large = _piece_bytes(source, target) >= MIN_DMA_PIECE_BYTES
        if is_large and driver.function("cuMemcpyBatchAsync") and not self._context.refuses_batches:
            sides = split(source, edges), split(target, edges)
            try:
                for copies in pair(
                    *sides, longest=_LAUNCH_BYTES, rows=_TABLE_ROWS, nbytes=_LAUNCH_BYTES
                ):
                    self._make_room(control)
                    self._run_dma(copies)
                return self.event()
            except DeviceError:  # if the context itself has failed, so will the kernel
                self._context.refuses_batches = True
        return self._run_kernel(source, target, HOST_PROGRAMS, control)

    def copy_on_device(self, source: Spans, target: Spans, control: Control) -> Event:
        return self._run_kernel(source, target, self._all_programs, control)

    def wipe(self, spans: Spans) -> Event:
        return self._run_kernel(None, spans, self._all_programs, Control())

    def event(self) -> Event:
        return Event(self._context, self._stream)

    def finish(self) -> None:
        try:
            self.event().result()
        except DeviceError:  # this needs no new event, but may keep a core busy
            with self._context.current():
                driver.call("cuStreamSynchronize", self._stream)
            raise
        self._queued.clear()

    def _run_kernel(
        self, source: Spans | None, target: Spans, programs: int, control: Control
    ) -> Event:
        sides = target if source is None else source, target
        tile = tile_for(*sides)
        for copies in pair(
            *sides, longest=tile.width_bytes, rows=_TABLE_ROWS, nbytes=_LAUNCH_BYTES
        ):
            self._make_room(control)
            if source is None:
                copies[:, SOURCE] = self._zeros
            with self._context.current():
                upload = self._table, copies.ctypes.data, copies.nbytes, self._stream
                driver.call("cuMemcpyHtoDAsync_v2", *upload)
                where = self._context.index, self._stream
                kernels.launch_copy(*where, self._table, len(copies), tile, programs)
            self._queued.append((self.event(), copies))
        return self.event()

    def _run_dma(self, copies: Copies) -> None:
        sources, targets, lengths = columns = np.ascontiguousarray(copies.T)
        attributes = driver.CopyAttributes(
            source_order=driver.MEMCPY_SRC_ACCESS_ORDER_STREAM,
            flags=driver.MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE,
        )
        first_copy, failed_copy = ctypes.c_size_t(), ctypes.c_size_t()
        with self._context.current():
            driver.call(
                "cuMemcpyBatchAsync",
                *(targets.ctypes.data, sources.ctypes.data, lengths.ctypes.data, len(lengths)),
                *(ctypes.byref(attributes), ctypes.byref(first_copy), 1),
                *(ctypes.byref(failed_copy), self._stream),
            )
        self._queued.append((self.event(), columns))

    def _make_room(self, control: Control) -> None:
        while len(self._queued) >= _QUEUED_LAUNCHES:
            self._queued[0][0].result()
            self._queued.popleft()
        control.check()


def _piece_bytes(source: Spans, target: Spans) -> int:
    return total_bytes(target) // max(len(source), len(target), 1)


def tile_for(source: Spans, target: Spans) -> Tile:
    if not (is_aligned(source, VECTOR_BYTES) and is_aligned(target, VECTOR_BYTES)):
        return BYTE_TILE
    fitting = (tile for tile in ALIGNED_TILES if tile.width_bytes <= _piece_bytes(source, target))
    return next(fitting, ALIGNED_TILES[-1])

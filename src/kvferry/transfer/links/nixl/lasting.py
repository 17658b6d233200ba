"""Memory that lives long enough to be worth registering for RDMA. Other memory is staged."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from kvferry.kv.pairing import split
from kvferry.kv.spans import Spans, lie_within
from kvferry.memory.arena import Arena
from kvferry.memory.buffers import Buffer, as_buffer
from kvferry.memory.sites import ranges_of
from kvferry.native.interrupts import Mutex
from kvferry.native.jit import Ints
from kvferry.transfer.links.nixl.ports import LendingPort
from kvferry.transfer.links.nixl.ucx import UcxConfig

_all: "weakref.WeakSet[Lasting]" = weakref.WeakSet()
_lock = Mutex()


class Lasting:
    """It is registered on first use, and deregistered when this object dies."""

    def __init__(self, buffers: Sequence[Buffer], ranges: Ints) -> None:
        self.owner, self.ranges, gpu = buffers, ranges, buffers[0].gpu
        self.gpu = gpu.index if gpu else None
        self.in_context = gpu.current if gpu else nullcontext  # UCX uses the thread's own
        self._holders = 0
        self._ports: dict[UcxConfig, LendingPort] = {}
        self._opening = Mutex()

    @classmethod
    def of(cls, buffers: Sequence[Buffer]) -> "Lasting":
        """Regions over the same memory, as an engine's cache groups are, share one."""
        ranges = ranges_of(buffers)
        with _lock:
            alike = (each for each in _all if np.array_equal(each.ranges, ranges))
            _all.add(memory := next(alike, None) or cls(buffers, ranges))
            memory._holders += 1
        return memory

    @classmethod
    def of_arena(cls, arena: Arena) -> "Lasting":
        return cls.of([as_buffer(np.asarray(arena))])

    def port(self, ucx_config: UcxConfig) -> LendingPort:
        with self._opening:
            if ucx_config not in self._ports:
                with self.in_context():
                    port = LendingPort(ucx_config, self.ranges, self.gpu)
                weakref.finalize(self, port.close, self.owner).atexit = False
                self._ports[ucx_config] = port
            return self._ports[ucx_config]

    def let_go(self) -> None:
        """After the last holder no transfer finds it, as other memory may get its addresses."""
        with _lock:
            self._holders -= 1
            if not self._holders:
                _all.discard(self)


def find(spans: Spans) -> tuple[Lasting, Spans] | None:
    """The memory that holds all of a stream, and the stream cut at the edges of its ranges."""
    with _lock:
        candidates = list(_all)
    for memory in candidates:
        if len(memory.ranges) and memory.ranges[0, 0] <= spans[0, 0] < memory.ranges[-1, 1]:
            pieces = split(spans, memory.ranges.ravel())
            if lie_within(pieces, memory.ranges):
                return memory, pieces
    return None

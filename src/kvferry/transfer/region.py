"""Regions: memory that an agent may offer or pull into."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

import msgspec
import numpy as np

from kvferry.errors import ClosedError, DeviceError
from kvferry.kv.layout import MAX_PLANES, Layout
from kvferry.memory import staging
from kvferry.memory.arena import Arena, arenas_holding
from kvferry.memory.pages import Pages
from kvferry.native.interrupts import Mutex
from kvferry.native.jit import Ints
from kvferry.transfer import protocol
from kvferry.transfer.handles import Offer, Transfer
from kvferry.transfer.links.nixl.lasting import Lasting
from kvferry.transfer.protocol import Id

if TYPE_CHECKING:
    from kvferry.memory.gpu.ipc import Allocation

_PerPlane = msgspec.Meta(max_length=MAX_PLANES)
_Offsets = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)], ...], _PerPlane]


class Description(msgspec.Struct, frozen=True):
    """A region as its readers see it. Only those on the same host learn where it lies."""

    layout: Layout
    bases: _Offsets = ()
    arenas: Annotated[tuple[Id, ...], _PerPlane] = ()
    offsets: _Offsets = ()
    on_gpu: bool = False


@functools.lru_cache(maxsize=64)
def read_description(data: bytes) -> tuple[Description, Ints]:
    description: Description = protocol.decode(data, Description)
    return description, np.array(description.bases, np.int64)


class Encoded(NamedTuple):
    local: bytes
    remote: bytes


def _shareable(pages: Pages) -> "Sequence[Arena | Allocation]":
    """What peers on this host can map, for each plane; or nothing."""
    if pages.site is None:
        return arenas_holding(pages.bases.tolist())
    for pool in staging.sending, staging.receiving:  # now, rather than in the first request
        pages.site.gpu.pin([pool.arena])
    try:
        return pages.site.gpu.allocations_holding(pages.bases.tolist())
    except DeviceError:
        return []


class Region:
    """Keeps its memory alive until it is closed."""

    def __init__(self, pages: Pages, registry: "set[Region]") -> None:
        self.layout, self.site = pages.layout, pages.site
        bases = tuple(pages.bases.tolist())
        self.arenas, on_gpu = _shareable(pages), pages.site is not None
        ids = tuple(arena.id for arena in self.arenas)
        offsets = tuple(at - arena.address for at, arena in zip(bases, self.arenas, strict=False))
        self.description = Encoded(
            msgspec.msgpack.encode(Description(self.layout, bases, ids, offsets, on_gpu)),
            msgspec.msgpack.encode(Description(self.layout, on_gpu=on_gpu)),
        )
        self._pages: Pages | None = pages
        self._lasting: Lasting | None = None
        self._was_used = False
        self._registry = registry
        self._pid = os.getpid()
        self._handles: set[Offer | Transfer] = set()
        self._lock = Mutex()

    @property
    def pages(self) -> Pages:
        if (pages := self._pages) is None:
            raise ClosedError("The region is closed. Register the memory again.")
        return pages

    def lasting(self) -> Lasting:
        """From now on, RDMA reaches it directly rather than through staging."""
        self._lasting = self._lasting or Lasting.of(self.pages.buffers)
        return self._lasting

    def start(self, handle: Offer | Transfer, begin: Callable[[], None]) -> None:
        """Calls `begin` unless the region is closed, and keeps the handle until it is done.

        If it raises, the caller must end the handle.
        """
        with self._lock:
            _ = self.pages
            if self._was_used:  # so it is not one of those that are made for a single request
                self.lasting()
            self._was_used = True
            handle.add_cleanup(self._handles.discard)
            self._handles.add(handle)
            begin()

    def close(self, *, cancel: bool = False) -> None:
        """Revokes offers that nobody is reading, and waits for all other I/O on the region.

        With `cancel`, that I/O is stopped rather than finished.
        """
        if os.getpid() != self._pid:  # after a fork, the I/O is the parent's
            return
        with self._lock:
            self._pages, self.arenas = None, []
            handles = self._handles.copy()
        for handle in handles:
            if cancel:
                handle.cancel()
            elif isinstance(handle, Offer):
                handle.drain()
        for handle in handles:
            handle.settle()
        with self._lock:
            lasting, self._lasting = self._lasting, None
        if lasting:
            lasting.let_go()
        self._registry.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

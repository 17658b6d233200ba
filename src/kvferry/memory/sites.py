"""Where spans lie, on the host or on a GPU, and copies that work for both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvferry.errors import LayoutError
from kvferry.kv.pairing import cut
from kvferry.kv.spans import Spans
from kvferry.memory import copy
from kvferry.memory.buffers import Buffer
from kvferry.native.jit import Ints

if TYPE_CHECKING:
    from kvferry.memory.gpu.context import Event
    from kvferry.memory.gpu.device import Gpu


class OnGpu(NamedTuple):
    gpu: "Gpu"
    edges: Ints  # of its allocations, which one DMA may not cross


Site = OnGpu | None  # None is the host

_is_ordered = ContextVar("is_ordered", default=False)


class Located(NamedTuple):
    spans: Spans
    site: Site = None

    def cut(self, start: int, stop: int) -> "Located":
        return Located(cut(self.spans, start, stop), self.site)


def site_of(buffers: Sequence[Buffer]) -> Site:
    gpus = {buffer.gpu for buffer in buffers}
    if len(gpus) > 1:
        raise LayoutError("These tensors are on several devices. Pass those of one at a time.")
    gpu = next(iter(gpus), None)
    return OnGpu(gpu, ranges_of(buffers).ravel()) if gpu else None


def ranges_of(buffers: Sequence[Buffer]) -> Ints:
    """Sorted (start, stop) addresses that cover the buffers. Those that only touch stay apart."""
    ranges: list[list[int]] = []
    for start, stop in sorted(buffer.extent for buffer in buffers):
        if ranges and start < ranges[-1][1]:
            ranges[-1][1] = max(stop, ranges[-1][1])
        elif start < stop:
            ranges.append([start, stop])
    return np.array(ranges, np.int64).reshape(-1, 2)


def work_so_far(site: Site) -> "Event | None":
    """What this thread has asked a GPU to do, which may still read or write the memory."""
    return site.gpu.work_so_far() if site and not _is_ordered.get() else None


@contextmanager
def already_ordered() -> Iterator[None]:
    """For a thread that has waited for the engine's work. Its own stream may hold later steps."""
    token = _is_ordered.set(True)
    try:
        yield
    finally:
        _is_ordered.reset(token)


def await_work(work: "Event | None", meanwhile: Callable[[], object] = lambda: None) -> None:
    if work:
        work.wait(meanwhile)


def wipe(target: Located, nbytes: int) -> None:
    """Zeroes the first `nbytes` of a stream."""
    if target.site:
        target.site.gpu.run_on_lane(lambda lane: lane.wipe(cut(target.spans, 0, nbytes)))
    else:
        copy.wipe(target.spans, nbytes)

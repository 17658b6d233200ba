"""One GPU, as the rest of kvferry sees it."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from kvferry.errors import DeviceError
from kvferry.memory.arena import Mapping
from kvferry.memory.gpu import driver, ipc, kernels, pinning
from kvferry.memory.gpu.context import Context, Event
from kvferry.memory.gpu.lanes import Lane
from kvferry.native.interrupts import Mutex, call_with_cleanup
from kvferry.native.jit import Ints

# A lane takes device memory, of which an engine leaves little once it has started.
_FIRST_LANES = 8

_gpus: dict[int, "Gpu"] = {}
_lock = Mutex()
os.register_at_fork(after_in_child=_gpus.clear)


class Gpu:
    """Thread-safe. It waits only for events, never for the whole device."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._context = context = Context(index)
        self.current = context.current
        if not context.attribute(driver.DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM):
            raise DeviceError(
                f"GPU {index} cannot reach pinned memory by its host address. Use host memory."
            )
        self._idle = [Lane(context) for _ in range(_FIRST_LANES)]
        self.run_on_lane(Lane.compile)

    def work_so_far(self) -> Event:
        """Fires when all that this thread has given to torch's current stream has run."""
        return Event(self._context, kernels.current_stream(self.index))

    def run_on_lane(self, enqueue_work: Callable[[Lane], object]) -> None:
        """Call `enqueue_work` with an idle lane, and wait for all that it has enqueued.

        It also waits after an exception or an interrupt, since that work touches callers' memory.
        """
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._context)
        is_idle = False

        def wait_and_release() -> None:
            nonlocal is_idle
            if not is_idle:
                lane.finish()
                is_idle = True
                self._idle.append(lane)

        call_with_cleanup(lambda: enqueue_work(lane), wait_and_release)

    def pin(self, mappings: Sequence[Mapping]) -> str:
        """Empty once all are pinned. Otherwise it says why one is not."""
        return max([pinning.pin(self._context, mapping) for mapping in mappings], default="")

    def edges_with(self, edges: Ints, pinned: Sequence[Mapping]) -> Ints:
        return np.sort(np.concatenate([edges, *map(pinning.pinned_edges, pinned)]))

    def allocations_holding(self, addresses: list[int]) -> list[ipc.Allocation]:
        return ipc.allocations_holding(self._context, addresses)

    def open_allocation(self, allocation_id: bytes, handle: bytes) -> ipc.Imported | ipc.Own:
        return ipc.open_allocation(self._context, allocation_id, handle)


def gpu_at(index: int) -> Gpu:
    with _lock:
        if index not in _gpus:
            _gpus[index] = Gpu(index)
        return _gpus[index]

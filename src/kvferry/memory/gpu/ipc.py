"""GPU allocations that other processes on this host can map, as they map arenas."""

import ctypes
import os
import weakref

from kvferry.errors import DeviceError
from kvferry.memory.gpu import driver
from kvferry.memory.gpu.context import Context
from kvferry.native.interrupts import Mutex

_by_address: "weakref.WeakValueDictionary[int, Allocation]" = weakref.WeakValueDictionary()
_by_id: "weakref.WeakValueDictionary[bytes, Allocation]" = weakref.WeakValueDictionary()
_lock = Mutex()


class Allocation:
    """One of this process's. Whoever keeps it also keeps a tensor inside it."""

    def __init__(self, context: Context, address: int, nbytes: int) -> None:
        self.id, self.context, self.address, self.nbytes = os.urandom(16), context, address, nbytes
        handle = driver.IpcHandle()
        driver.call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        self.handle = bytes(handle)


class Imported:
    """Another process's allocation, mapped until this object dies."""

    def __init__(self, context: Context, handle: bytes) -> None:
        with context.current():
            self.address = driver.ask(
                "cuIpcOpenMemHandle_v2",
                driver.IpcHandle.from_buffer_copy(handle),
                driver.IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
            )
            context.free_with(self, "cuIpcCloseMemHandle", self.address)
            self.nbytes = _range_around(self.address)[1]


class Own:
    """CUDA does not open a process's own handle, and there is no need to."""

    def __init__(self, context: Context, allocation: Allocation) -> None:
        if allocation.context is not context:
            raise DeviceError("it is on another GPU of this same process")
        self.address, self.nbytes = allocation.address, allocation.nbytes


def allocations_holding(context: Context, addresses: list[int]) -> list[Allocation]:
    found = []
    with _lock, context.current():
        for start, nbytes in map(_range_around, addresses):
            if (allocation := _by_address.get(start)) is None:
                allocation = Allocation(context, start, nbytes)
                _by_address[start] = _by_id[allocation.id] = allocation
            found.append(allocation)
    return found


def open_allocation(context: Context, allocation_id: bytes, handle: bytes) -> Imported | Own:
    own = _by_id.get(allocation_id)
    return Own(context, own) if own else Imported(context, handle)


def _range_around(address: int) -> tuple[int, int]:
    nbytes = ctypes.c_size_t()
    return driver.ask("cuMemGetAddressRange_v2", ctypes.byref(nbytes), address), nbytes.value

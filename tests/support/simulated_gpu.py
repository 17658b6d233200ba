"""A stand-in for CUDA's driver, for machines without a GPU.

It takes the same calls through ctypes, and keeps the rules that the real one does. The host cannot
touch device addresses. A stream runs later, on a thread. Host memory must be pinned, and one DMA
stays inside one allocation. A kernel launch is carried out row by row from its table.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import queue
import struct
import threading
import time
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.memory.arena import Arena, map_received
from kvferry.memory.buffers import Buffer, as_buffer
from kvferry.memory.gpu import device, driver, ipc, kernels

INVALID_VALUE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 201, 700
ENGINE_STREAM = 1
LAG_S = 0.0003  # before each piece of work, so that whoever does not wait for it loses the race


class CudaError(Exception):
    pass


def _words(address, count):
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


def _put(pointer, value, kind=ctypes.c_uint64):
    kind.from_address(pointer).value = value


class Allocation:
    """Device addresses that fault if the host touches them, and where the bytes really are."""

    def __init__(self, real, nbytes, keep):
        self._reserved = mmap.mmap(-1, nbytes + 2 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._reserved))
        size = ctypes.c_size_t(len(self._reserved))
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), size, 0)
        self.address = start + real % mmap.PAGESIZE
        self.real, self.nbytes, self.keep = real, nbytes, keep


class Untouchable(np.ndarray):
    def __repr__(self):
        return "<device memory>"


class DeviceTensor(torch.Tensor):
    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    def __repr__(self):
        return "<device tensor>"


def _array_at(address, owner, shape, strides, dtype):
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    interface["data"] = address, False
    holder = SimpleNamespace(__array_interface__=interface, owner=owner)
    return np.asarray(holder).view(dtype)


class SimulatedGpu:
    is_simulated = True

    def __init__(self):
        self.calls = Counter()
        self.refusals = {}  # the error that a call is to give
        self.pinned = {}
        self.faults = []
        self._allocations = weakref.WeakValueDictionary()
        self._owned, self._events, self._handles = {}, {}, itertools.count(100)
        self._streams = {}
        self._local = threading.local()
        self._start_stream(ENGINE_STREAM)

    # What tests use.

    def zeros(self, shape, dtype=torch.uint8):
        nbytes = int(np.prod(shape)) * dtype.itemsize
        arena = Arena(nbytes)
        allocation = self._add(Allocation(arena.address, arena.nbytes, arena))
        raw = _array_at(allocation.address, allocation, (nbytes,), None, np.dtype("u1"))
        return torch.from_numpy(raw).view(dtype).view(shape).as_subclass(DeviceTensor)

    def write(self, tensor, values):
        """In the order of the engine's stream, like everything that torch does."""
        self._enqueue(ENGINE_STREAM, lambda: self._real(tensor).copy_(torch.as_tensor(values)))

    def read(self, tensor):
        done = threading.Event()
        self._enqueue(ENGINE_STREAM, done.set)
        done.wait()
        return self._real(tensor).clone()

    def keep_busy(self, seconds):
        self._enqueue(ENGINE_STREAM, lambda: time.sleep(seconds))

    @contextlib.contextmanager
    def held(self):
        """The engine's stream runs nothing until the block ends."""
        released = threading.Event()
        self._enqueue(ENGINE_STREAM, released.wait)
        try:
            yield
        finally:
            released.set()

    @property
    def copies(self):
        return self.calls["launch"] + self.calls["batch"]

    def alias(self, memory):
        """Host memory as the GPU's, so that a test can go on using it as an array."""
        buffer = as_buffer(memory)
        view, (start, stop) = buffer.view, buffer.extent
        allocation = self._add(Allocation(start, max(stop - start, 1), view))
        address = allocation.address + buffer.address - start
        hidden = _array_at(address, allocation, view.shape, view.strides, view.dtype)
        return Buffer(hidden.view(Untouchable), buffer.dtype, device.gpu_at(0))

    def _real(self, tensor):
        start = tensor.untyped_storage().data_ptr()
        raw = torch.from_numpy(np.asarray(self._allocation_at(start).keep)).view(tensor.dtype)
        return raw.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    # Memory and streams.

    def _add(self, allocation):
        self._allocations[allocation.address] = allocation
        return allocation

    def _allocation_at(self, address):
        for reference in self._allocations.valuerefs():
            if (each := reference()) and 0 <= address - each.address < each.nbytes:
                return each
        return None

    def _translate(self, addresses, lengths, *, may_span):
        """Real addresses. Raises unless each range is in device memory or pinned."""
        alive = [each for reference in self._allocations.valuerefs() if (each := reference())]
        ranges = [(each.address, each.nbytes, each.real) for each in alive]
        for start, nbytes in sorted(self.pinned.copy().items()):
            if may_span and ranges and sum(ranges[-1][:2]) == start:
                ranges[-1] = ranges[-1][0], ranges[-1][1] + nbytes, ranges[-1][2]
            else:
                ranges.append((start, nbytes, start))
        starts, sizes, reals = np.array(sorted(ranges)).T
        at = np.searchsorted(starts, addresses, "right") - 1
        if (at < 0).any() or (addresses + lengths > starts[at] + sizes[at]).any():
            raise CudaError(ILLEGAL_ADDRESS)
        return addresses - starts[at] + reals[at]

    def _copy(self, sources, targets, lengths, *, may_span):
        sources, targets = (
            self._translate(side, lengths, may_span=may_span) for side in (sources, targets)
        )
        for row in zip(targets.tolist(), sources.tolist(), lengths.tolist(), strict=True):
            _memmove(*row)

    def _start_stream(self, handle):
        work = self._streams[handle] = queue.SimpleQueue()

        def run():
            while True:
                try:
                    work.get()()
                except Exception as error:  # noqa: BLE001 - events report it
                    self.faults.append(error)

        threading.Thread(target=run, name="simulated-stream", daemon=True).start()

    def _enqueue(self, stream, action):
        self._streams[stream].put(lambda: (time.sleep(LAG_S), action()))

    def launch_copy(self, index, stream, table, count, tile, programs):
        self.calls["launch"] += count > 0

        def run():
            rows = _words(self._allocation_at(table).real, 3 * count).reshape(-1, 3)
            assert rows[:, 2].max() <= tile.width_bytes
            assert not (tile.is_aligned and (rows % kernels.VECTOR_BYTES).any())
            self._copy(*rows.T, may_span=True)

        if count:
            self._enqueue(stream, run)

    # The driver.

    @functools.cache  # noqa: B019 - there is one, for good
    def _callback(self, name):
        def answer(*arguments):
            self.calls[name] += 1
            needs_context = not name.startswith(("cuInit", "cuDevice", "cuCtx", "cuGetError"))
            if needs_context and not getattr(self._local, "depth", 0):
                return INVALID_CONTEXT
            try:
                return self.refusals.get(name) or getattr(self, name)(*arguments) or 0
            except CudaError as error:
                return error.args[0]
            except Exception as error:  # noqa: BLE001 - ctypes would only print it
                self.faults.append(error)
                return INVALID_VALUE

        return ctypes.CFUNCTYPE(ctypes.c_int, *driver.SIGNATURES[name])(answer)

    def function(self, name):
        return None if self.refusals.get(name) == "absent" else self._callback(name)

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorString(self, code, text):
        _put(text, ctypes.addressof(_SIMULATED))

    def cuDeviceGet(self, result, index):
        _put(result, index, ctypes.c_int)

    def cuDeviceGetAttribute(self, result, name, index):
        _put(result, 1, ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, result, index):
        _put(result, 7)

    def cuCtxPushCurrent_v2(self, context):
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, result):
        self._local.depth -= 1

    def cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    def cuStreamCreate(self, result, flags):
        assert flags == driver.STREAM_NON_BLOCKING
        self._start_stream(handle := next(self._handles))
        _put(result, handle)

    def cuStreamSynchronize(self, stream):
        self._streams[stream].put((done := threading.Event()).set)
        done.wait()

    def cuEventCreate(self, result, flags):
        self._events[handle := next(self._handles)] = threading.Event()
        _put(result, handle)

    def cuEventRecord(self, event, stream):
        self._streams[stream].put(self._events[event].set)

    def cuEventQuery(self, event):
        return 0 if self._events[event].is_set() else driver.ERROR_NOT_READY

    def cuEventSynchronize(self, event):
        self._events[event].wait()
        return ILLEGAL_ADDRESS if self.faults else 0

    def cuEventDestroy_v2(self, event):
        del self._events[event]

    def cuMemAlloc_v2(self, result, nbytes):
        memory = np.full(nbytes, 0xAB, np.uint8)
        allocation = self._add(Allocation(memory.ctypes.data, nbytes, memory))
        self._owned[allocation.address] = allocation
        _put(result, allocation.address)

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        (real,) = self._translate(np.array([address]), nbytes, may_span=False).tolist()
        self._enqueue(stream, lambda: ctypes.memset(real, value, nbytes))

    def cuMemcpyHtoDAsync_v2(self, address, source, nbytes, stream):
        (real,) = self._translate(np.array([address]), nbytes, may_span=False).tolist()
        self._enqueue(stream, lambda: _memmove(real, source, nbytes))

    def cuMemcpyBatchAsync(self, targets, sources, lengths, count, attributes, firsts, *rest):
        self.calls["batch"] += 1
        attribute_count, _, stream = rest
        order = driver.CopyAttributes.from_address(attributes).source_order
        assert (order, attribute_count, _words(firsts, 1)[0]) == (1, 1, 0)
        columns = [_words(column, count).copy() for column in (sources, targets, lengths)]
        self._enqueue(stream, lambda: self._copy(*columns, may_span=False))

    def cuMemHostRegister_v2(self, address, nbytes, flags):
        if any(at < address + nbytes and address < at + size for at, size in self.pinned.items()):
            return INVALID_VALUE
        self.pinned[address] = nbytes
        return 0

    def cuMemHostUnregister(self, address):
        ctypes.string_at(address, 1)  # it must still be mapped
        del self.pinned[address]

    def cuMemGetAddressRange_v2(self, start, nbytes, address):
        allocation = self._allocation_at(address)
        _put(start, allocation.address)
        _put(nbytes, allocation.nbytes)

    def cuIpcGetMemHandle(self, handle, address):
        fd = getattr(self._allocations[address].keep, "fd", -1)
        ctypes.memmove(handle, struct.pack("qqq", os.getpid(), fd, address), 24)

    def cuIpcOpenMemHandle_v2(self, result, handle, flags):
        pid, fd, address = struct.unpack_from("qqq", bytes(handle))
        if pid == os.getpid():  # the real one refuses, but so one process can test the link
            theirs = self._allocations[address]
            allocation = Allocation(theirs.real, theirs.nbytes, theirs.keep)
        else:
            with open(f"/proc/{pid}/fd/{fd}", "rb") as file:  # noqa: PTH123
                mapping = map_received(file.fileno(), writable=False)
            allocation = Allocation(mapping.address, mapping.nbytes, mapping)
        self._owned[allocation.address] = self._add(allocation)
        _put(result, allocation.address)

    def cuIpcCloseMemHandle(self, address):
        del self._owned[address]


_SIMULATED = ctypes.create_string_buffer(b"simulated")
_memmove = ctypes.PyDLL(None).memmove  # with the GIL, which is far quicker for small pieces
_memmove.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@functools.cache
def simulated_gpu():
    """From now on, this process has one."""
    gpu = SimulatedGpu()
    driver.function = gpu.function
    kernels.launch_copy, kernels.current_stream = gpu.launch_copy, lambda _: ENGINE_STREAM
    gpu.open_own, ipc.open_allocation = (
        ipc.open_allocation,
        lambda context, _, handle: ipc.Imported(context, handle),
    )
    return gpu

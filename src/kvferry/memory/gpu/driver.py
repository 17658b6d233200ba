"""The calls of CUDA's driver that kvferry makes, as cuda.h declares them."""

import ctypes
import functools
from ctypes import c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from kvferry.errors import DeviceError

ERROR_NOT_READY = 600
STREAM_NON_BLOCKING = 1
STREAM_CAPTURE_MODE_RELAXED = 2
EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING = 1, 2
MEMHOSTREGISTER_PORTABLE, MEMHOSTREGISTER_DEVICEMAP = 1, 2
IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
MEMCPY_SRC_ACCESS_ORDER_STREAM = 1
MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE = 1
DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
IPC_HANDLE_SIZE = 64


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * IPC_HANDLE_SIZE),)


class CopyAttributes(ctypes.Structure):
    _fields_ = (("source_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


_POINTER, _ADDRESS = c_void_p, c_uint64

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, _POINTER),
    "cuDeviceGet": (_POINTER, c_int),
    "cuDeviceGetAttribute": (_POINTER, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
    "cuCtxPushCurrent_v2": (_POINTER,),
    "cuCtxPopCurrent_v2": (_POINTER,),
    "cuThreadExchangeStreamCaptureMode": (_POINTER,),
    "cuStreamCreate": (_POINTER, c_uint),
    "cuStreamSynchronize": (_POINTER,),
    "cuEventCreate": (_POINTER, c_uint),
    "cuEventRecord": (_POINTER, _POINTER),
    "cuEventQuery": (_POINTER,),
    "cuEventSynchronize": (_POINTER,),
    "cuEventDestroy_v2": (_POINTER,),
    "cuMemAlloc_v2": (_POINTER, c_size_t),
    "cuMemsetD8Async": (_ADDRESS, c_ubyte, c_size_t, _POINTER),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, _POINTER, c_size_t, _POINTER),
    # The form of CUDA 12.8, which later drivers keep under this name.
    "cuMemcpyBatchAsync": (*[_POINTER] * 3, c_size_t, *[_POINTER] * 2, c_size_t, *[_POINTER] * 2),
    "cuMemHostRegister_v2": (_POINTER, c_size_t, c_uint),
    "cuMemHostUnregister": (_POINTER,),
    "cuMemGetAddressRange_v2": (_POINTER, _POINTER, _ADDRESS),
    "cuIpcGetMemHandle": (_POINTER, _ADDRESS),
    "cuIpcOpenMemHandle_v2": (_POINTER, IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (_ADDRESS,),
}
# These touch only the calling thread's state. Taking the GIL back would cost more than they do.
_KEEP_THE_GIL = {"cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"}


@functools.cache
def function(name: str) -> Any:
    """None if the driver is too old to have it."""
    try:
        library = (ctypes.PyDLL if name in _KEEP_THE_GIL else ctypes.CDLL)("libcuda.so.1")
    except OSError as error:
        raise DeviceError(
            f"Cannot load NVIDIA's driver: {error}. Other GPUs are not supported; use host memory."
        ) from None
    if found := getattr(library, name, None):
        found.argtypes = SIGNATURES[name]
    return found


def call(name: str, *arguments: Any) -> bool:
    """False if the answer is "not ready"."""
    if (code := function(name)(*arguments)) not in (0, ERROR_NOT_READY):
        text = ctypes.c_char_p()
        function("cuGetErrorString")(code, ctypes.byref(text))
        raise DeviceError(
            f"{name} failed with CUDA error {code}, {(text.value or b'unknown').decode()}. "
            "Run `kvferry doctor` on this host."
        )
    return not code


def ask(name: str, *arguments: Any, kind: Any = c_uint64) -> int:
    """For a call whose first parameter takes its result."""
    result = kind()
    call(name, ctypes.byref(result), *arguments)
    return int(result.value)

"""A GPU's context, and events in it."""

import contextlib
import ctypes
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvferry.errors import DeviceError
from kvferry.memory.gpu import driver

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2e-5, 1e-3


class Context:
    """The primary context, which torch uses too."""

    def __init__(self, index: int) -> None:
        self.index = index
        driver.call("cuInit", 0)
        self._device = driver.ask("cuDeviceGet", index, kind=ctypes.c_int)
        self._handle = driver.ask("cuDevicePrimaryCtxRetain", self._device)
        self.refuses_batches = False

    def attribute(self, name: int) -> int:
        return driver.ask("cuDeviceGetAttribute", name, self._device, kind=ctypes.c_int)

    @contextmanager
    def current(self) -> Iterator[None]:
        # In any other mode, a call from this thread would break a graph that the engine captures.
        mode = ctypes.c_int(driver.STREAM_CAPTURE_MODE_RELAXED)
        driver.call("cuCtxPushCurrent_v2", self._handle)
        try:
            driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            yield
        finally:
            driver.function("cuThreadExchangeStreamCaptureMode")(ctypes.byref(mode))
            driver.ask("cuCtxPopCurrent_v2")

    def free(self, name: str, handle: int) -> None:
        """For finalizers. A context that has failed took everything with it."""
        with contextlib.suppress(DeviceError), self.current():
            driver.call(name, handle)

    def free_with(self, owner: Any, name: str, handle: int) -> None:
        weakref.finalize(owner, self.free, name, handle).atexit = False


class Event:
    """Fires when the work that was on a stream at its making has ended."""

    def __init__(self, context: Context, stream: int) -> None:
        self._context = context
        with context.current():
            flags = driver.EVENT_BLOCKING_SYNC | driver.EVENT_DISABLE_TIMING
            self._handle = driver.ask("cuEventCreate", flags)
            context.free_with(self, "cuEventDestroy_v2", self._handle)
            driver.call("cuEventRecord", self._handle, stream)

    def done(self) -> bool:
        with self._context.current():
            return driver.call("cuEventQuery", self._handle)

    def result(self) -> None:
        """Sleeps until it fires."""
        with self._context.current():
            driver.call("cuEventSynchronize", self._handle)

    def wait(self, meanwhile: Callable[[], object]) -> None:
        """For the engine's own work, which may take long. `meanwhile` may raise to give up."""
        pause_s = _FIRST_PAUSE_S
        while not self.done():
            meanwhile()
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

"""Decorators that compile Python to machine code when its module loads, and cache the result.

Numba notices a change only in a kernel's own file, so after editing a helper that another file
calls, delete the `*.nbi` files.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
import numpy.ma  # Numba would load it during the first request, for 20 ms
from llvmlite.binding import ffi
from numba.core.ccallback import CFunc
from numpy.typing import NDArray

from kvferry.native.kernel_cache import open_kernel_cache

# A vLLM engine on CPU calls vars() on every module's globals as it starts. This object would
# answer with a C function, and so stop any engine that starts after Numba has loaded.
getattr(ffi.lib, "_fntab", {}).setdefault("__dict__", {})


Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]

INT = numba.int64
FLOAT = numba.float64
BOOL = numba.boolean


def array(item: Any, dims: int = 1, *, writable: bool = False) -> Any:
    """The type of a contiguous array. A read-only parameter takes writable arrays too."""
    return numba.types.Array(numba.from_dtype(np.dtype(item)), dims, "C", readonly=not writable)


INTS, INT_ROWS, BYTES = array(np.int64), array(np.int64, 2), array(np.uint8)
INTS_OUT, INT_ROWS_OUT = array(np.int64, writable=True), array(np.int64, 2, writable=True)

_INTERNAL = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def kernel[F: Callable[..., Any]](*parameters: Any) -> Callable[[F], F]:
    """A function that Python calls. It keeps the GIL unless it calls `release_gil`."""

    def compile_kernel(function: F) -> F:
        dispatcher: Any = numba.njit(error_model="numpy")(function)
        dispatcher._cache = open_kernel_cache(function)
        dispatcher.compile(parameters)
        dispatcher.disable_compile()
        return cast(F, dispatcher)

    return compile_kernel


def helper[F: Callable[..., Any]](function: F) -> F:
    """A small function that only kernels call. It cannot allocate, so it counts no references."""
    return cast(F, numba.njit(forceinline=True, **_INTERNAL)(function))


def subroutine[F: Callable[..., Any]](function: F) -> F:
    """A helper too large to copy into each caller."""
    return cast(F, numba.njit(**_INTERNAL)(function))


def macro[F: Callable[..., Any]](function: F) -> F:
    """A helper that is pasted into its caller, and so may return arrays."""
    return cast(F, numba.njit(inline="always")(function))


def thread_main(function: Callable[[int], int]) -> Any:
    """A function that a native thread can start in. Its `address` is the entry point."""
    callback: Any = CFunc(function, ((INT,), INT), locals={}, options={"error_model": "numpy"})
    callback._cache = open_kernel_cache(function)
    callback.compile()
    return callback

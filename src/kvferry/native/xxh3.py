"""XXH3, as kernels call it: the C function inside the xxhash package's extension."""

import ctypes
import importlib

from llvmlite.binding import add_symbol
from numba import types

_NAME = "XXH3_64bits_withSeed"
_library = ctypes.CDLL(importlib.import_module("xxhash._xxhash").__file__)
# Where it exists, the first picks the widest vectors that this CPU has.
_function = getattr(_library, f"{_NAME}_dispatch", None) or getattr(_library, _NAME)
add_symbol("kvferry_xxh3", ctypes.cast(_function, ctypes.c_void_p).value)

# (address, length, seed)
xxh3 = types.ExternalFunction("kvferry_xxh3", types.int64(*[types.int64] * 3))

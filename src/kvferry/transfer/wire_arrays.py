"""Arrays inside messages: little-endian 64-bit integers in a binary field."""

import numpy as np

from kvferry.errors import ProtocolError
from kvferry.native.jit import Ints


def ints_from(data: bytes, columns: int | None = None) -> Ints:
    if len(data) % (8 * (columns or 1)):
        raise ProtocolError("An array of 64-bit integers has stray bytes.")
    values = np.frombuffer(data, np.int64)
    return values.reshape(-1, columns) if columns else values

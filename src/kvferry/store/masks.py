"""Working on some of a call's keys, chosen by a flag for each."""

import numpy as np
from numpy.typing import NDArray

from kvferry.native.jit import Ints
from kvferry.store.messages import Keys

Mask = NDArray[np.bool_]


def select_keys(keys: Keys, chosen: Mask) -> Keys:
    lengths, data = np.frombuffer(keys.lengths, np.uint8), np.frombuffer(keys.data, np.uint8)
    return Keys(keys.namespace, lengths[chosen].tobytes(), data[chosen.repeat(lengths)].tobytes())


def spread(values: Ints, chosen: Mask, elsewhere: int) -> Ints:
    """The chosen keys' values, back in their places among all of the keys."""
    result = np.full(len(chosen), elsewhere)
    result[chosen] = values
    return result

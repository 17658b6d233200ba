"""Pages whose parts each lie at even steps in memory, addressed by a slot for every token."""

from typing import NamedTuple

import numpy as np

from kvferry.kv.spans import Spans, append, new_spans
from kvferry.memory.rows import Rows
from kvferry.native.jit import INT, INT_ROWS_OUT, INTS, INTS_OUT, Ints, kernel


class Grid(NamedTuple):
    addresses: Ints  # of page 0's parts
    strides: Ints
    lengths: Ints

    def rows(self, slots: Ints, page_slots: int, owner: object) -> Rows:
        """For slots that have passed `are_pages`."""
        sizes = np.empty(len(slots) // page_slots, np.int64)
        spans = new_spans(len(sizes) * len(self.lengths))
        return Rows(spans[: _locate(*self, slots, page_slots, spans, sizes)], sizes, True, owner)


@kernel(INTS, INT, INT)
def are_pages(slots: Ints, page_slots: int, capacity: int) -> bool:
    for slot in slots[::page_slots]:
        if slot % page_slots or not 0 <= slot <= capacity - page_slots:
            return False
    return True


@kernel(INTS, INTS, INTS, INTS, INT, INT_ROWS_OUT, INTS_OUT)
def _locate(
    addresses: Ints,
    strides: Ints,
    lengths: Ints,
    slots: Ints,
    page_slots: int,
    spans: Spans,
    sizes: Ints,
) -> int:
    count = 0
    for row in range(len(sizes)):
        page, sizes[row] = slots[row * page_slots] // page_slots, 0
        for part in range(len(lengths)):
            count = append(spans, count, addresses[part] + page * strides[part], lengths[part])
            sizes[row] += lengths[part]
    return count

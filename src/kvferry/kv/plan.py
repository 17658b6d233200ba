"""Plans: from layouts and block lists to the spans that a link copies.

The two sides agree on a `Stream`, an order of cells. Each then finds that stream in its own
memory with `locate`, knowing nothing of the other's strides or block size.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from kvferry.errors import BlockError, LayoutError, LimitError
from kvferry.kv.blocks import checked_blocks, pick
from kvferry.kv.layout import Layout, Plane, Shard
from kvferry.kv.spans import Spans, append, fitted
from kvferry.native.jit import BOOL, INT, INT_ROWS, INT_ROWS_OUT, INTS, Ints, helper, kernel
from kvferry.native.libc import release_gil, restore_gil

MAX_CELL_RUNS = 1 << 20
_LONG_WALK_STEPS = 1 << 18  # about 2 ms

# The columns of a plane's row in the table that the kernel walks.
_PLANE, _OFFSET, _BLOCK_STRIDE, _HEAD_STRIDE, _TOKEN_STRIDE = range(5)
_RUN_BYTES, _FIRST_RUN, _RUNS, _DENSE = range(5, 9)


class Stream(NamedTuple):
    """Cells in order of chunk, plane, head and token, unless a flag changes that."""

    shard: Shard
    start_token: int
    stop_token: int
    chunk_tokens: int
    token_major: bool = False  # tokens outside heads
    packed: bool = False  # a layer's planes inside both


class Placement(NamedTuple):
    """The first `tokens` tokens of some blocks of a pool."""

    layout: Layout
    blocks: Ints
    tokens: int

    def select(self, positions: Ints) -> "Placement":
        """Only the blocks at these positions of the list."""
        count, block_tokens = len(self.blocks), self.layout.block_tokens
        positions = checked_blocks(positions, count, "select")
        if len(positions) > count:
            raise BlockError(f"select has {len(positions)} entries, but the offer has {count}.")
        tokens = len(positions) * block_tokens
        if unfilled := count * block_tokens - self.tokens:
            if count - 1 in positions[:-1]:
                raise BlockError("The offer's last block is partly filled, so select it last.")
            tokens -= unfilled if count - 1 in positions[-1:] else 0
        return Placement(self.layout, pick(self.blocks, positions), tokens)


def place(layout: Layout, blocks: Ints, tokens: int | None = None) -> Placement:
    """`tokens` must end within the last of the blocks. By default it fills them."""
    tokens = len(blocks) * layout.block_tokens if tokens is None else operator.index(tokens)
    if tokens < 0 or len(blocks) != layout.blocks_for(tokens):
        raise BlockError(
            f"{tokens} tokens do not end in the last of {len(blocks)} blocks of "
            f"{layout.block_tokens}. Name exactly the blocks that they fill."
        )
    return Placement(layout, blocks, tokens)


def stream_from(source: Placement, shard: Shard, skip_tokens: int = 0) -> Stream:
    """The order in which the source's memory is most nearly contiguous."""
    if not 0 <= skip_tokens <= source.tokens:
        raise BlockError(f"skip_tokens is {skip_tokens}. Give 0 to {source.tokens}.")
    layout, plane = source.layout, source.layout.planes[0]
    token_major = shard.heads > 1 and (
        layout.block_tokens == 1 or abs(plane.token_stride) > abs(plane.head_stride)
    )
    return Stream(
        shard, skip_tokens, source.tokens, layout.block_tokens, token_major, layout.packed
    )


@functools.lru_cache(maxsize=64)
def check_compatible(source: Layout, target: Layout, shard: Shard) -> None:
    """Raises unless both hold `shard`, and its cells mean the same in both."""
    if source.encoding != target.encoding or source.layer_planes != target.layer_planes:
        raise LayoutError(
            f"The source has {source.layer_planes} tensors a layer in the encoding "
            f"{source.encoding!r}, and the target {target.layer_planes} in {target.encoding!r}. "
            "Describe both sides in the same way."
        )
    for theirs, ours in zip(source.cells(shard), target.cells(shard), strict=True):
        if theirs != ours:
            raise LayoutError(
                f"The source holds {theirs} where the target holds {ours}. "
                "Give the target the same dtype and shape."
            )


def locate(placement: Placement, bases: Ints, stream: Stream) -> Spans:
    """Where `stream` lies, given the address of each plane's first cell."""
    layout, blocks = placement.layout, placement.blocks
    start, stop = stream.start_token, stream.stop_token
    if not 0 <= start <= stop <= len(blocks) * layout.block_tokens:
        raise BlockError(f"Tokens {start} to {stop} do not fit in {len(blocks)} blocks.")
    if len(bases) != len(layout.planes):
        raise LayoutError("A layout needs one address for each of its planes.")
    table, runs = _geometry(layout, stream.shard, stream.token_major)
    if len(table) == len(runs) == stream.shard.heads == layout.block_tokens == 1:
        moved = blocks[start:stop]
        return fitted(len(moved), lambda out: _walk_blocks(table, bases, moved, out))
    group = layout.layer_planes if stream.packed else 1
    chunk_tokens, heads = stream.chunk_tokens, stream.shard.heads
    order = start, stop, chunk_tokens, heads, group, stream.token_major
    pieces = max(len(blocks), (stop - start) // chunk_tokens) + 2
    return fitted(
        pieces * len(runs) * heads,
        lambda out: _walk_cells(table, runs, bases, blocks, layout.block_tokens, *order, out),
    )


@functools.lru_cache(maxsize=64)
def _geometry(layout: Layout, shard: Shard, token_major: bool) -> tuple[Ints, Ints]:
    """A table row for each plane of `shard`, and the offsets of the runs in their cells."""
    rows, all_runs, first_run = [], [], 0
    for index in layout.plane_indices(shard):
        plane = layout.planes[index]
        run_bytes, runs = _cell_runs(plane)
        offset = (shard.first_head - layout.shard.first_head) * plane.head_stride
        inner_stride = plane.head_stride if token_major else plane.token_stride
        dense = len(runs) == 1 and inner_stride == run_bytes
        strides = plane.block_stride, plane.head_stride, plane.token_stride
        rows.append((index, offset, *strides, run_bytes, first_run, len(runs), dense))
        all_runs.append(runs)
        first_run += len(runs)
    return np.array(rows, np.int64), np.concatenate(all_runs)


_ONE_RUN = np.zeros(1, np.int64)


def _cell_runs(plane: Plane) -> tuple[int, Ints]:
    """A cell as equally long contiguous runs: their length, and their offsets."""
    axes = [axis for axis in zip(plane.cell.shape, plane.cell_strides, strict=True) if axis[0] != 1]
    run_bytes = plane.cell.item_bytes
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    if math.prod(size for size, _ in axes) > MAX_CELL_RUNS:
        raise LimitError(
            f"One block falls into over {MAX_CELL_RUNS:,} separate pieces. "
            "Make its innermost axes contiguous."
        )
    runs = _ONE_RUN
    for size, stride in axes:
        runs = np.add.outer(runs, np.arange(size) * stride).ravel()
    return run_bytes, runs


@helper
def _cell_address(table: Ints, plane: int, bases: Ints, block: int, head: int, slot: int) -> int:
    start = (
        bases[table[plane, _PLANE]] + table[plane, _OFFSET] + block * table[plane, _BLOCK_STRIDE]
    )
    return int(start + head * table[plane, _HEAD_STRIDE] + slot * table[plane, _TOKEN_STRIDE])


@kernel(INT_ROWS, INTS, INTS, INT_ROWS_OUT)
def _walk_blocks(table: Ints, bases: Ints, blocks: Ints, spans: Spans) -> int:
    """A shortcut for plain arrays, in which each block is one cell and one run."""
    count, first = 0, _cell_address(table, 0, bases, 0, 0, 0)
    stride, length = table[0, _BLOCK_STRIDE], table[0, _RUN_BYTES]
    for index in range(len(blocks)):
        count = append(spans, count, first + blocks[index] * stride, length)
    return count


@kernel(INT_ROWS, INTS, INTS, INTS, INT, INT, INT, INT, INT, INT, BOOL, INT_ROWS_OUT)
def _walk_cells(
    table: Ints,
    runs: Ints,
    bases: Ints,
    blocks: Ints,
    block_tokens: int,
    start: int,
    stop: int,
    chunk_tokens: int,
    heads: int,
    group: int,
    token_major: bool,
    spans: Spans,
) -> int:
    step_cells = min(chunk_tokens, block_tokens) if group == 1 and table[0, _DENSE] else 1
    step_cells = min(step_cells, heads) if token_major else step_cells
    gil = release_gil((stop - start) * len(runs) * heads // step_cells > _LONG_WALK_STEPS)
    count = 0
    while start < stop and count < len(spans):
        tokens = min(stop - start, chunk_tokens - start % chunk_tokens)
        outers, inners = (tokens, heads) if token_major else (heads, tokens)
        for first_plane in range(0, len(table), group):
            dense = group == 1 and table[first_plane, _DENSE]
            for outer in range(outers):
                inner = 0
                while inner < inners:
                    token, head = (outer, inner) if token_major else (inner, outer)
                    position, slot = divmod(start + token, block_tokens)
                    cells = inners - inner if dense else 1
                    if not token_major:
                        cells = min(cells, block_tokens - slot)
                    for plane in range(first_plane, first_plane + group):
                        address = _cell_address(table, plane, bases, blocks[position], head, slot)
                        first_run, length = (
                            table[plane, _FIRST_RUN],
                            table[plane, _RUN_BYTES] * cells,
                        )
                        for run in range(first_run, first_run + table[plane, _RUNS]):
                            if count < len(spans):
                                count = append(spans, count, address + runs[run], length)
                    inner += cells
        start += tokens
    restore_gil(gil)
    return count

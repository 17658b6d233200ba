"""The Triton kernels. Both take a table of addresses, so one launch covers every layer."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kvferry.settings import KIB

VECTOR_BYTES = 16
WARPS = 8


class Tile(NamedTuple):
    """What one program copies at a time: `rows` pieces of up to `width_bytes`."""

    rows: int
    width_bytes: int
    is_aligned: bool = True  # to VECTOR_BYTES


# A tile keeps as many bytes in flight whatever the size of its pieces, to hide PCIe's latency.
ALIGNED_TILES = Tile(1, 32 * KIB), Tile(8, 4 * KIB), Tile(128, 256)
BYTE_TILE = Tile(16, 256, is_aligned=False)


@triton.jit(do_not_specialize=["table", "count"])
def copy_kernel(
    table: tl.int64,
    count: tl.int64,
    rows: tl.constexpr,
    width_bytes: tl.constexpr,
    is_aligned: tl.constexpr,
) -> None:
    copies = table.to(tl.pointer_type(tl.int64))
    first = tl.program_id(0).to(tl.int64) * rows
    while first < count:
        row = first + tl.arange(0, rows)
        source = tl.load(copies + 3 * row, row < count, other=0)
        target = tl.load(copies + 3 * row + 1, row < count, other=0)
        length = tl.load(copies + 3 * row + 2, row < count, other=0).to(tl.int32)
        if is_aligned:  # the hints let each thread move 16 bytes an instruction
            reading = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
            writing = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
            length = tl.multiple_of(length // 4, 4)
            column = tl.arange(0, width_bytes // 4)[None, :]
        else:
            reading = source.to(tl.pointer_type(tl.int8))
            writing = target.to(tl.pointer_type(tl.int8))
            column = tl.arange(0, width_bytes)[None, :]
        inside = column < length[:, None]
        tl.store(writing[:, None] + column, tl.load(reading[:, None] + column, inside), inside)
        first += tl.num_programs(0) * rows


@triton.jit(do_not_specialize=["seed"])
def checksum_kernel(
    table: tl.tensor, sums: tl.tensor, seed: tl.int64, step_words: tl.constexpr
) -> None:
    row = tl.program_id(0)
    words = tl.load(table + 2 * row).to(tl.pointer_type(tl.uint64))
    count = tl.load(table + 2 * row + 1).to(tl.int32)
    total = tl.zeros((step_words,), tl.uint64)
    first = 0
    while first < count:
        at = first + tl.arange(0, step_words)
        salt = seed.to(tl.uint64) + at.to(tl.uint64) * 0x1E3779B97F4A7C15
        # Each step can be undone, so a change to one word always changes the sum.
        mixed = tl.load(words + at, at < count, other=0) ^ salt
        mixed = (mixed ^ (mixed >> 32)) * 0x3F58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 29)) * 0x14D049BB133111EB
        total += mixed ^ (mixed >> 32)
        first += step_words
    tl.store(sums + row, tl.sum(total).to(tl.int64))


def enqueue_copy(table_address: int, count: int, tile: Tile, programs: int) -> None:
    """On torch's current stream. The table is as kv/pairing.py makes it."""
    grid = (max(1, min(programs, -(-count // tile.rows))),)
    copy_kernel[grid](table_address, count, *tile, num_warps=WARPS)


def launch_copy(device: int, stream: int, *arguments: Any) -> None:
    with torch.cuda.stream(torch.cuda.ExternalStream(stream, device)):
        enqueue_copy(*arguments)


def current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)

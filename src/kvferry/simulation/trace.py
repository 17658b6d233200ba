"""Reading a trace: one request a line, in JSON."""

import functools
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from kvferry.errors import TraceError
from kvferry.native.jit import Ints

MAX_LINE_CHARS = 1 << 24
MAX_BLOCKS = 1 << 26

# By the preceding block's number, or None at a prompt's start, and the block's hash id.
_BlockNumbers = dict[tuple[int | None, int | str], int]


class _Request(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]
    timestamp: float = 0


class Trace(NamedTuple):
    prompts: list[Ints]  # the whole blocks of each, numbered from 0
    input_tokens: int
    distinct_blocks: int


def read_trace(path: Path, block_tokens: int) -> Trace:
    numbers: _BlockNumbers = {}
    timed: list[tuple[float, Ints]] = []
    input_tokens = blocks = 0
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = iter(functools.partial(file.readline, MAX_LINE_CHARS), "")
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                request = _parse(line, block_tokens, f"Line {number} of {path}")
                ids = request.hash_ids[: request.input_length // block_tokens]
                prompt = _number_blocks(ids, numbers)
                timed.append((request.timestamp, np.array(prompt, np.int64)))
                input_tokens, blocks = input_tokens + request.input_length, blocks + len(ids)
                if blocks > MAX_BLOCKS:
                    raise TraceError(f"{path} has over {MAX_BLOCKS:,} blocks. Take a part of it.")
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}. Name a trace's file.") from None
    if not input_tokens:
        raise TraceError(f"{path} has no request with any tokens. Name another trace.")
    timed.sort(key=lambda request: request[0])
    return Trace([prompt for _, prompt in timed], input_tokens, len(numbers))


def _number_blocks(hash_ids: list[int | str], numbers: _BlockNumbers) -> list[int]:
    """Return a number for each block's whole prefix, and add the new prefixes to `numbers`.

    A hash id may cover only its block's tokens, but the block's KV depends on all before it.
    """
    block_numbers = []
    number = None
    for hash_id in hash_ids:
        number = numbers.setdefault((number, hash_id), len(numbers))
        block_numbers.append(number)
    return block_numbers


def _parse(line: str, block_tokens: int, where: str) -> _Request:
    if len(line) == MAX_LINE_CHARS:
        raise TraceError(f"{where} is over {MAX_LINE_CHARS:,} characters. Give a request a line.")
    try:
        request = msgspec.json.decode(line, type=_Request, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(
            f"{where} is not a request: {error}. Each line needs a JSON object in UTF-8, like "
            '{"input_length": 1100, "hash_ids": [0, 1, 2]}.'
        ) from None
    if abs(len(request.hash_ids) * block_tokens - request.input_length) >= block_tokens:
        raise TraceError(
            f"{where} has {len(request.hash_ids):,} hash_ids for {request.input_length:,} tokens, "
            f"which does not fit blocks of {block_tokens}. Correct it, or give --block-tokens."
        )
    return request

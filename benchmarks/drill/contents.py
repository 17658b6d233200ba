"""Bytes that follow from a key or a prefix, so that any process can check any of them."""

import zlib

import numpy as np
import xxhash

from benchmarks.drill.plan import ROLES
from kvferry.settings import KIB, MIB

TOKEN_SHAPE = (4, 2, 2, 32)  # layers, keys and values, heads and words: 4 KiB
_ODD = np.uint64(0x9E3779B97F4A7C15)
_NOISE = np.random.PCG64(0).random_raw(2 * MIB // 8)
_SYSTEM_PROMPT_TOKENS = 40


class WrongBytesError(Exception):
    pass


def poison_of(role):
    """Each role has its own, so a reader can tell the owner's freed blocks from its own."""
    return 0xE0 + ROLES.index(role)


def size_of(key):
    share = zlib.crc32(key.encode()) / 2**32
    return int((2 * MIB if share > 0.99 else 256 * KIB) ** share) - 1


def value_of(key):
    size = size_of(key)
    words = _NOISE[: size // 8 + 1] ^ np.uint64(xxhash.xxh64_intdigest(key.encode()))
    return words.view(np.uint8)[:size]


def prompt_of(conversation, tokens):
    ids = np.arange(tokens)
    ids[_SYSTEM_PROMPT_TOKENS:] += conversation << 16
    return ids


def kv_of(prompt):
    """As in a model, each token's depends on every token before it."""
    states = np.cumsum((prompt.astype(np.uint64) + np.uint64(1)) * _ODD)
    cells = _NOISE[: np.prod(TOKEN_SHAPE)].reshape(TOKEN_SHAPE)
    return states.reshape(-1, 1, 1, 1, 1) ^ cells


def require(found, what, *allowed):
    """Each byte must be that of one of `allowed`, which are arrays or single bytes."""
    found = _bytes_of(found)
    is_right = np.zeros(len(found), bool)
    for each in allowed:
        if not np.isscalar(each) and len(each := _bytes_of(each)) != len(found):
            raise WrongBytesError(f"{what} has {len(found):,} bytes, not {len(each):,}")
        is_right |= found == each
    if not is_right.all():
        wrong = np.flatnonzero(~is_right)
        raise WrongBytesError(
            f"{what} has {len(wrong):,} wrong of {len(found):,} bytes, "
            f"from {wrong[0]:,} on: {found[wrong[:8]].tobytes().hex()}"
        )


def _bytes_of(data):
    return np.frombuffer(data if isinstance(data, bytes) else data.ravel(), np.uint8)

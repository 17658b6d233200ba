"""The names and the bytes of a bucket's objects. docs/object-storage.md specifies them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from kvferry.native.jit import Bytes, Floats
from kvferry.store.masks import Mask, select_keys
from kvferry.store.messages import KEY_BYTES, Keys

ROOT = "kvferry-format-1"
PACKS, REMOVALS, CLOCK = "packs", "removals", "clock"
MAX_COUNT = 1 << 14  # of a pack's entries, or a removal's keys
MAX_PACK_BYTES = 1 << 30
EVERY = NEVER = (1 << 64) - 1  # in place of a namespace, and of a time

_PATH = re.compile(f"({PACKS}|{REMOVALS})/" + "-".join(["([0-9a-f]{16})"] * 5))
_WORD_BYTES = 8


class Name(NamedTuple):
    folder: str
    sent_us: int
    writer: int
    namespace: int
    keys: int  # a removal with none is a clear
    until_us: int  # when a pack expires; the latest birth that a removal covers

    @property
    def path(self) -> str:
        return f"{self.folder}/" + "-".join(f"{number:016x}" for number in self[1:])

    @property
    def seed(self) -> int:
        return xxhash.xxh3_64_intdigest(self.path.encode()) >> 1


def parse_name(path: str) -> Name | None:
    """None for an object that no store would write."""
    if not (match := _PATH.fullmatch(path)):
        return None
    name = Name(match[1], *(int(field, 16) for field in match.groups()[1:]))
    is_clear = name.folder == REMOVALS and not name.keys
    has_scope = name.namespace < 1 << 63 or (is_clear and name.namespace == EVERY)
    has_time = name.folder == PACKS or name.until_us < 1 << 53
    return name if has_scope and has_time and (is_clear or 0 < name.keys <= MAX_COUNT) else None


def first_path(folder: str, sent_us: int) -> str:
    """It sorts before all that was sent from then on."""
    return f"{folder}/{max(0, sent_us):016x}"


class Deletion(NamedTuple):
    """Of each key's values that were put until its time."""

    keys: Keys
    until_s: Floats

    @classmethod
    def joined(cls, parts: Sequence["Deletion"]) -> "Deletion":
        lengths = b"".join(part.keys.lengths for part in parts)
        keys = Keys(parts[0].keys.namespace, lengths, b"".join(part.keys.data for part in parts))
        return cls(keys, np.concatenate([part.until_s for part in parts]))

    def select(self, chosen: Mask) -> "Deletion":
        return Deletion(select_keys(self.keys, chosen), self.until_s[chosen])

    def split(self) -> list["Deletion"]:
        """Into parts that each fit an object."""
        numbers = np.arange(len(self.until_s)) // MAX_COUNT
        return [self.select(numbers == number) for number in range(numbers[-1] + 1)]

    def encode(self, name: Name) -> bytes:
        body = self.until_s.astype("<f8").tobytes() + self.keys.lengths + self.keys.data
        return body + xxhash.xxh3_64_digest(body, name.seed)

    @classmethod
    def decode(cls, name: Name, data: Bytes) -> "Deletion | None":
        """None if it is damaged."""
        body, seal = data[:-_WORD_BYTES], data[-_WORD_BYTES:].tobytes()
        times, lengths, keys = np.split(body, np.array([_WORD_BYTES, _WORD_BYTES + 1]) * name.keys)
        is_whole = len(lengths) == name.keys and lengths.sum() == len(keys)
        if not is_whole or lengths.max() > KEY_BYTES:
            return None
        if seal != xxhash.xxh3_64_digest(body.data, name.seed):
            return None
        return cls(Keys(name.namespace, lengths.tobytes(), keys.tobytes()), times.view("<f8"))

    @staticmethod
    def most_bytes(name: Name) -> int:
        return name.keys * (_WORD_BYTES + 1 + KEY_BYTES) + _WORD_BYTES

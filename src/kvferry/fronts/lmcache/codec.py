"""The record in which LMCache describes a chunk. It needs neither LMCache nor torch."""

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from kvferry.errors import LayoutError

DIMS = 4
HEAD = struct.Struct("<2i")  # the payload's length, and its format
GROUP = struct.Struct(f"<{1 + DIMS}i")  # a dtype and a shape

# By code, with the bytes of an element. LMCache reads two codes as float16, and writes the second.
_DTYPES = (
    (None, 1),
    ("float16", 2),
    ("float16", 2),
    ("bfloat16", 2),
    ("float32", 4),
    ("float64", 8),
    ("uint8", 1),
    ("float8_e4m3fn", 1),
    ("float8_e5m2", 1),
)
_CODES = {name: code for code, (name, _) in enumerate(_DTYPES)}
_MAX_FIELD = (1 << 31) - 1

Shape = tuple[int, ...]


class MemoryFormat(IntEnum):
    UNDEFINED = 0
    KV_2LTD = 1
    KV_T2D = 2
    KV_2TD = 3
    BINARY = 4
    BINARY_BUFFER = 5
    KV_MLA_FMT = 6
    EC_TD = 7
    HS_TD = 8


_BINARY = (MemoryFormat.BINARY, MemoryFormat.BINARY_BUFFER)


def pad_shape(shape: Sequence[int]) -> Shape:
    """The four dims that are written."""
    if len(shape) > DIMS:
        raise LayoutError(f"The shape {tuple(shape)} has over {DIMS} dims. Merge some of them.")
    return (*shape, *[0] * (DIMS - len(shape)))


def strip_shape(dims: Sequence[int], fmt: int = MemoryFormat.UNDEFINED) -> Shape:
    """The shape that four dims are read as."""
    count = len(dims)
    while count > 1 and dims[count - 1] == 0 and fmt not in _BINARY:
        count -= 1
    return tuple(dims[:count])


def record_bytes(groups: int) -> int:
    return HEAD.size + groups * GROUP.size


@dataclass(init=False)
class RemoteMetadata:
    """A payload's length and format, with a shape and a dtype for each cache group.

    It also takes torch's sizes and dtypes and LMCache's formats, and keeps them as plain values.
    """

    length: int
    shapes: list[Shape]
    dtypes: list[str | None]
    fmt: MemoryFormat

    def __init__(
        self, length: int, shapes: Iterable[Sequence[int]], dtypes: Iterable[object], fmt: Any
    ) -> None:
        self.length = _field(length)
        self.shapes = [tuple(map(_field, shape)) for shape in shapes]
        self.dtypes = list(map(_dtype_name, dtypes))
        try:
            self.fmt = MemoryFormat(getattr(fmt, "value", fmt))
        except ValueError:
            raise LayoutError(f"LMCache has no format {fmt!r}. Use a MemoryFormat.") from None
        if not self.shapes or len(self.shapes) != len(self.dtypes):
            raise LayoutError("Give one or more groups, with a shape and a dtype for each.")

    @property
    def described_bytes(self) -> int:
        """What the shapes hold. In a sound record it equals `length`."""
        return sum(
            math.prod(strip_shape(shape)) * _DTYPES[_CODES[dtype]][1]
            for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        )

    def serialize(self) -> bytes:
        groups = zip(self.shapes, self.dtypes, strict=True)
        packed = [GROUP.pack(_CODES[dtype], *pad_shape(shape)) for shape, dtype in groups]
        return b"".join([HEAD.pack(self.length, self.fmt), *packed])

    def serialize_into(self, buffer: bytearray | memoryview) -> None:
        record, target = self.serialize(), memoryview(buffer).cast("B")
        if len(target) < len(record):
            raise LayoutError(f"The buffer is too short. Give one of {len(record)} bytes.")
        target[: len(record)] = record

    @classmethod
    def deserialize(cls, data: bytes | bytearray | memoryview, groups: int | None = None) -> Self:
        """Without `groups`, `data` must be the record alone. With it, more may follow."""
        view = memoryview(data).cast("B")
        nbytes = len(view) if groups is None else record_bytes(groups)
        if not record_bytes(1) <= nbytes <= len(view) or (nbytes - HEAD.size) % GROUP.size:
            raise LayoutError(
                f"{len(view):,} bytes are not a record, which has {HEAD.size} and then "
                f"{GROUP.size} for each group. Pass the whole record, and `groups` if more follows."
            )
        length, fmt = HEAD.unpack_from(view)
        shapes, dtypes = [], []
        for code, *dims in GROUP.iter_unpack(view[HEAD.size : nbytes]):
            if not 0 <= code < len(_DTYPES):
                raise LayoutError(f"LMCache has no dtype {code}. Check that this is a record.")
            shapes.append(strip_shape(dims, fmt))
            dtypes.append(_DTYPES[code][0])
        return cls(length, shapes, dtypes, fmt)


def _field(number: int) -> int:
    if not 0 <= operator.index(number) <= _MAX_FIELD:
        raise LayoutError(f"A length or a dim is {number:,}. Keep each from 0 to {_MAX_FIELD:,}.")
    return operator.index(number)


def _dtype_name(dtype: object) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name not in _CODES:
        known = ", ".join(map(str, _CODES))
        raise LayoutError(f"LMCache has no dtype {name!r}. Use one of {known}.")
    return name

"""What a step statistics file holds, and the arithmetic behind it."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

MAX_MS = 1e15
MAX_EXACT_VALUES = 4096
# Veltkamp's split by this keeps a float's first 8 bits, so a value moves by 0.4% at most.
_SPLITTER = 2.0**45 + 1

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_MS)]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]


class Summary(msgspec.Struct, omit_defaults=True):
    count: Count
    sum_ms: Annotated[float, msgspec.Meta(ge=0, le=1e100)]
    mean_ms: Milliseconds
    p50_ms: Milliseconds
    p95_ms: Milliseconds
    max_ms: Milliseconds
    histogram: list[tuple[Milliseconds, Count]] | None = None


class StepFile(msgspec.Struct):
    role: str
    counters: dict[str, Summary]


class Histogram:
    """Exact until it has seen many different values, and rounded from then on."""

    def __init__(self) -> None:
        self._counts: collections.Counter[float] = collections.Counter()
        self._is_exact = True
        self._sum_ms = self._max_ms = 0.0

    def extend(self, samples: Sequence[float]) -> None:
        self._sum_ms += math.fsum(samples)
        self._max_ms = max(self._max_ms, max(samples, default=0.0))
        self._counts.update(samples if self._is_exact else _rounded(samples))
        if self._is_exact and len(self._counts) > MAX_EXACT_VALUES:
            exact, self._counts, self._is_exact = self._counts, collections.Counter(), False
            for value, count in zip(_rounded(exact), exact.values(), strict=True):
                self._counts[value] += count

    def summary(self) -> Summary:
        pairs, count = sorted(self._counts.items()), self._counts.total()
        p50, p95 = _percentiles(pairs, self._max_ms)
        mean = self._sum_ms / max(count, 1)
        return Summary(count, self._sum_ms, mean, p50, p95, self._max_ms, pairs)


def merge(parts: Sequence[Summary]) -> Summary:
    """Percentiles are true if every part has a histogram, and otherwise the worst."""
    count, total = sum(part.count for part in parts), math.fsum(part.sum_ms for part in parts)
    most = max(part.max_ms for part in parts)
    if all(part.histogram is not None for part in parts):
        pairs = sorted(pair for part in parts for pair in part.histogram or ())
        p50, p95 = _percentiles(pairs, most)
    else:
        p50, p95 = max(part.p50_ms for part in parts), max(part.p95_ms for part in parts)
    return Summary(count, total, total / max(count, 1), p50, p95, most)


def _rounded(values: Iterable[float]) -> list[float]:
    return [(scaled := value * _SPLITTER) - (scaled - value) for value in values]


def _percentiles(pairs: Sequence[tuple[float, int]], most: float) -> list[float]:
    ends = list(itertools.accumulate(count for _, count in pairs))
    if not ends or not ends[-1]:
        return [0.0, 0.0]
    places = (bisect.bisect_right(ends, round((ends[-1] - 1) * share)) for share in (0.5, 0.95))
    return [min(pairs[place][0], most) for place in places]

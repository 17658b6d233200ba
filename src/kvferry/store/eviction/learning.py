"""Learns each class's chance of reuse by age, from a sample of keys, whether evicted or not.

Age is counted in the keys that calls have named since.
"""

import numpy as np

from kvferry.native.jit import FLOAT, Floats, helper, kernel, subroutine
from kvferry.store.eviction.classes import AGE_EDGES, AGES, CLASSES, FAMILIES, age_bin
from kvferry.store.tables import (
    AT_RISK,
    ENDED,
    ENDED_AGES,
    EXPOSURE,
    HISTORY_SLOTS,
    HITS,
    TABLES,
    VALUE,
    Tables,
)

_PAUSE_KEYS, _PAUSE_CALLS = 4096, 128  # at least, between two lessons of a few milliseconds
_HISTORY_PER_ENTRY = 8  # the sample is thinned until it reaches back this many stores' worth
_SAMPLE_RANGE = 1 << 14
# The keys of a call come back together, so evidence is counted in calls.
_REMEMBERED_CALLS = 8000
_PRIOR_CALLS = 0.7
_WIDE_BINS, _NARROW_BINS = 3, 1
_RECENCY_PRIOR = 1e-4  # with no evidence, the oldest entry goes first


@helper
def slot_of(digest: int) -> int:
    return digest & (HISTORY_SLOTS - 1)


@helper
def tag_of(digest: int) -> int:
    return digest >> 32


@helper
def is_sampled(tables: Tables, digest: int) -> bool:
    draw = digest // HISTORY_SLOTS & (_SAMPLE_RANGE - 1)
    return bool(
        draw * _HISTORY_PER_ENTRY * tables.totals[0].entries < HISTORY_SLOTS * _SAMPLE_RANGE
    )


@helper
def end_wait(tables: Tables, slot: int, is_hit: bool) -> None:
    """The key in this slot came back, or is forgotten for another."""
    seen, counts = tables.history[slot], tables.lessons
    age = tables.totals[0].clock - seen.used_at
    at = age_bin(age)
    counts[ENDED, seen.group, at] += 1
    counts[ENDED_AGES, seen.group, at] += age
    counts[HITS, seen.group, at] += is_hit


@subroutine
def note_call(tables: Tables, hits: int) -> bool:
    """Whether it is time to learn. A store that does not evict has no need to."""
    totals = tables.totals[0]
    totals.recent_hits += hits
    totals.recent_hits_squared += hits * hits
    totals.calls += 1
    has_paused = totals.calls >= _PAUSE_CALLS and totals.clock >= totals.lesson_clock + _PAUSE_KEYS
    return bool(has_paused and totals.evictions > totals.lesson_evictions)


@subroutine
def _add_spans(counts: Floats, ages: Floats, out: Floats) -> None:
    """Adds the time spent in each bin by waits, given their number and summed age by last bin."""
    longer = 0.0
    for at in range(AGES - 1, -1, -1):
        out[at] += (
            longer * (AGE_EDGES[at + 1] - AGE_EDGES[at]) + ages[at] - counts[at] * AGE_EDGES[at]
        )
        longer += counts[at]


@kernel(TABLES)
def _add_exposure(tables: Tables) -> None:
    """The waits that are still open count too, for the part that is new since the last lesson."""
    lessons, clock = tables.lessons, tables.totals[0].clock
    counts, ages = np.zeros((2, CLASSES, AGES))
    for seen in tables.history:
        if seen.mark:
            at = age_bin(clock - seen.used_at)
            counts[seen.group, at] += 1
            ages[seen.group, at] += clock - seen.used_at
    for group in range(CLASSES):
        exposure, at_risk = lessons[EXPOSURE, group], lessons[AT_RISK, group]
        _add_spans(lessons[ENDED, group], lessons[ENDED_AGES, group], exposure)
        _add_spans(counts[group], ages[group], exposure)
        for at in range(AGES):
            exposure[at] = max(0.0, exposure[at] - at_risk[at])
            at_risk[at] = lessons[ENDED, group, at] = lessons[ENDED_AGES, group, at] = 0
        _add_spans(counts[group], ages[group], at_risk)


@helper
def _around(values: Floats, at: int, reach: int) -> float:
    total = 0.0
    for other in range(max(0, at - reach), min(AGES, at + reach + 1)):
        total += values[other] * (1 - abs(other - at) / (reach + 1))
    return total


@kernel(TABLES, FLOAT)
def _estimate_hazards(tables: Tables, prior: float) -> Floats:
    """The rate of reuse by class and age: that of all keys, corrected for ever finer pools."""
    hits, exposure = tables.lessons[HITS], tables.lessons[EXPOSURE]
    hazards = np.empty((CLASSES, AGES))
    all_hits, all_exposure = np.zeros((2, AGES))
    for group in range(CLASSES):
        for at in range(AGES):
            all_hits[at] += hits[group, at]
            all_exposure[at] += exposure[group, at]
    for at in range(AGES):
        at_risk = _around(all_exposure, at, _NARROW_BINS) + AGE_EDGES[at + 1]
        rate = _around(all_hits, at, _NARROW_BINS) / at_risk
        for group in range(CLASSES):
            hazards[group, at] = rate + _RECENCY_PRIOR / AGE_EDGES[at + 1]
    for step in range(len(FAMILIES) + 1):
        pools = FAMILIES[min(step, len(FAMILIES) - 1)]
        reach = _WIDE_BINS if step < len(FAMILIES) else _NARROW_BINS
        seen, expected, factors = np.zeros((3, CLASSES, AGES))
        is_used = np.zeros(CLASSES, np.bool_)
        for group in range(CLASSES):
            is_used[pools[group]] = True
            for at in range(AGES):
                seen[pools[group], at] += hits[group, at]
                expected[pools[group], at] += hazards[group, at] * exposure[group, at]
        for pool in range(CLASSES):
            for at in range(AGES if is_used[pool] else 0):
                surprise = _around(seen[pool], at, reach) + prior
                factors[pool, at] = surprise / (_around(expected[pool], at, reach) + prior)
        for group in range(CLASSES):
            for at in range(AGES):
                hazards[group, at] *= factors[pools[group], at]
    return hazards


@subroutine
def _best_rates(hazards: Floats, ages: int, out: Floats) -> None:
    """For each age, the most hits per unit of residence that keeping an entry for a while gives."""
    for first in range(ages):
        alive, hits, residence, best = 1.0, 0.0, 0.0, 0.0
        for at in range(first, ages):
            width = AGE_EDGES[at + 1] - AGE_EDGES[at]
            stay = alive * width / max(1 + hazards[at] * width / 2, hazards[at] * width)
            hits, residence = hits + stay * hazards[at], residence + stay
            alive -= stay * hazards[at]
            best = max(best, hits / residence)
        out[first] = best


@kernel(TABLES)
def learn(tables: Tables) -> None:
    """Works out again what an entry of each class and age is worth."""
    totals, counts = tables.totals[0], tables.lessons
    totals.lesson_clock, totals.lesson_evictions, totals.calls = totals.clock, totals.evictions, 0
    _add_exposure(tables)
    call_hits = max(1.0, totals.recent_hits_squared / max(1, totals.recent_hits))
    hazards = _estimate_hazards(tables, _PRIOR_CALLS * call_hits)
    for group in range(CLASSES):
        _best_rates(hazards[group], min(AGES, age_bin(totals.clock) + 2), counts[VALUE, group])
    kept = _REMEMBERED_CALLS * call_hits / max(1, totals.recent_hits)
    if kept < 1:
        for group in range(CLASSES):
            for at in range(AGES):
                counts[HITS, group, at] *= kept
                counts[EXPOSURE, group, at] *= kept
        totals.recent_hits *= kept
        totals.recent_hits_squared *= kept

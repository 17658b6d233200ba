"""What a lookup says about a prompt: which tier has its start, and why the rest is missing."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from kvferry.kv.resuming import Group
from kvferry.store.messages import DAMAGED, EVICTED, IN_BUCKET, IN_MEMORY, ON_DISK, UNSEEN
from kvferry.telemetry.requests import Outcome, Reason

# The outcome of the tokens before a position, unless an earlier verdict has covered them.
Verdict = tuple[int, Outcome]
PRESENT, _LOST = (ON_DISK, IN_MEMORY, IN_BUCKET), (EVICTED, DAMAGED)
_SOURCES: dict[int, Outcome] = {IN_BUCKET: "bucket", ON_DISK: "disk", IN_MEMORY: "memory"}
_SLOW_RUN = re.compile(b"%c+|%c+" % (ON_DISK, IN_BUCKET))
_ANYWHERE = 1 << 62


class Finding(NamedTuple):
    tokens: int  # where the hit ends
    branch: int = 0  # as in `Resume`
    sources: Sequence[Verdict] = ()
    reasons: Sequence[Verdict] = ()

    @classmethod
    def handed_off(cls, tokens: int) -> "Finding":
        return cls(tokens, sources=[(tokens, "peer")])

    @classmethod
    def failed(cls, start: int, stop: int, reason: Reason) -> "Finding":
        return cls(start, reasons=[(stop, reason)])


class Seen(NamedTuple):
    """The whereabouts of each row of one part. As bytes, since NumPy would let go of the GIL."""

    group: Group
    rows: bytearray

    def end_of_last(self, *whereabouts: int) -> int:
        return (max(map(self.rows.rfind, whereabouts)) + 1) * self.group.row_tokens

    def start_of_first(self, *whereabouts: int) -> int:
        """The end of the rows if there is none."""
        found = [at for at in map(self.rows.find, whereabouts) if at >= 0]
        return min(found, default=len(self.rows)) * self.group.row_tokens


def count_tokens(verdicts: Sequence[Verdict], start: int, stop: int) -> dict[Outcome, int]:
    tokens: dict[Outcome, int] = {}
    for end, outcome in verdicts:
        if (count := min(end, stop) - start) > 0:
            tokens[outcome] = tokens.get(outcome, 0) + count
            start += count
    return tokens


def sources_of(seen: Sequence[Seen], start: int) -> list[Verdict]:
    """A token is from the slowest tier of any of its pieces. The rows begin at `start`."""
    full = [each for each in seen if each.group.kind == "full"]
    if not full:  # one snapshot then stands for every token
        last = {max(_SOURCES, key=each.end_of_last) for each in seen if each.end_of_last(*PRESENT)}
        return [(_ANYWHERE, _slowest(last))]
    edges = sorted(
        (start + at * group.row_tokens, step, rows[run.start()])
        for group, rows in full
        for run in _SLOW_RUN.finditer(rows)
        for at, step in zip(run.span(), (1, -1), strict=True)
    )
    verdicts: list[Verdict] = []
    open_runs: Counter[int] = Counter()
    for position, step, tier in edges:
        verdicts.append((position, _slowest(+open_runs)))
        open_runs[tier] += step
    return [*verdicts, (_ANYWHERE, "memory")]


def _slowest(tiers: Container[int]) -> Outcome:
    return next((source for tier, source in _SOURCES.items() if tier in tiers), "memory")


def reasons_of(seen: Sequence[Seen], start: int) -> list[Verdict]:
    """For the tokens that the store is known to have had.

    It remembers only a sample of the keys, but a chain was stored from its start. So a row that
    it lost vouches for all before it, and for those after it that are of no use without it.
    """
    full = [each for each in seen if each.group.kind == "full"]
    lost_end = max((each.end_of_last(*_LOST) for each in seen), default=0)
    if any(each.end_of_last(*_LOST) for each in full):
        lost_end = max(lost_end, min(each.end_of_last(*_LOST, *PRESENT) for each in full))
    is_damaged = any(each.start_of_first(DAMAGED) < each.start_of_first(EVICTED) for each in seen)
    held_end = min((each.start_of_first(UNSEEN, *_LOST) for each in full), default=0)
    return [
        (start + lost_end, "damaged" if is_damaged else "evicted"),
        (start + held_end, "no_snapshot"),
    ]

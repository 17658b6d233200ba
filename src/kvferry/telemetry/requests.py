"""The record of a request: what became of each token of its prompt."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

import msgspec

Source = Literal["engine", "memory", "disk", "bucket", "peer"]
Reason = Literal[
    "never_seen",
    "evicted",
    "timed_out",
    "damaged",
    "incompatible",
    "store_unreachable",
    "peer_unreachable",
    "ticket_ended",
    "slow_link",
    "no_snapshot",
    "unused",
    "uncacheable",
    "error",
    "tail",
]
Outcome = Literal[Source, "replayed", Reason]

SOURCES: tuple[Source, ...] = get_args(Source)
REASONS: tuple[Reason, ...] = get_args(Reason)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
HAND_OFF_FAILURES: tuple[Reason, ...] = (
    "timed_out",
    "damaged",
    "incompatible",
    "peer_unreachable",
    "ticket_ended",
    "error",
)

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class RequestRecord(msgspec.Struct, kw_only=True):
    """The values of `tokens` add up to the prompt's length. Records can be summed with `add`."""

    requests: _Count = 0
    tokens: dict[Outcome, _Count] = {}
    lookup_s: _Seconds = 0.0
    load_s: _Seconds = 0.0
    failed_hand_offs: dict[Reason, _Count] = {}

    @property
    def prompt_tokens(self) -> int:
        return sum(self.tokens.values())

    def add(self, other: "RequestRecord") -> None:
        self.requests += other.requests
        self.lookup_s += other.lookup_s
        self.load_s += other.load_s
        _add_counts(self.tokens, other.tokens)
        _add_counts(self.failed_hand_offs, other.failed_hand_offs)


def kind_of(outcome: str) -> str:
    """Whether the tokens were "reused", "replayed" or "computed"."""
    return "reused" if outcome in SOURCES else "replayed" if outcome == "replayed" else "computed"


def _add_counts[K](totals: dict[K, int], counts: Mapping[K, int]) -> None:
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + count

"""Following one request until it runs, to explain each token of its prompt."""

from dataclasses import dataclass, field

from kvferry import errors
from kvferry.cache.findings import Finding, Verdict, count_tokens
from kvferry.telemetry.requests import Reason, RequestRecord

_NOTHING = Finding(0)


@dataclass(slots=True)
class Account:
    finding: Finding = _NOTHING  # the latest answer, from the store or a ticket
    cacheable_tokens: int = 0
    lookup_s: float = 0.0
    load_s: float = 0.0
    failed_hand_off: Reason | None = None
    _failures: list[Verdict] = field(default_factory=list)

    def fail(self, stop: int, reason: Reason, kept: int = 0) -> None:
        """The tokens before `stop` were to be loaded, and the first `kept` have arrived."""
        self._failures += [(kept, "unused"), (stop, reason), *self.finding.reasons]
        self.finding = Finding(kept, sources=self.finding.sources)

    def fail_hand_off(self, stop: int, reason: Reason) -> None:
        self.failed_hand_off = reason
        self.fail(stop, reason)

    def record(self, prompt_tokens: int, *, own: int, reused: int, hit: int) -> RequestRecord:
        """The engine had `own` tokens itself, starts at `reused`, and replays up to `hit`."""
        finding = self.finding
        verdicts: list[Verdict] = [
            (min(own, reused), "engine"),
            *((min(stop, reused), source) for stop, source in finding.sources),
            (hit, "replayed"),
            *self._failures,
            (finding.tokens, "unused"),
            *finding.reasons,
            (self.cacheable_tokens, "tail"),
            (prompt_tokens, "uncacheable"),
        ]
        return RequestRecord(
            requests=1,
            tokens=count_tokens(verdicts, 0, prompt_tokens),
            lookup_s=self.lookup_s,
            load_s=self.load_s,
            failed_hand_offs={self.failed_hand_off: 1} if self.failed_hand_off else {},
        )


def reason_for(error: Exception, unreachable: Reason) -> Reason:
    if isinstance(error, errors.PeerTimeoutError):
        return "timed_out"
    if isinstance(error, errors.LeaseEndedError):  # a store ends only those of slow readers
        return "ticket_ended" if unreachable == "peer_unreachable" else "timed_out"
    if isinstance(error, errors.PeerError | errors.LinkError):
        return unreachable
    if isinstance(error, errors.LayoutError | errors.BlockError | errors.TicketError):
        return "incompatible"
    return "error"


def reason_for_ticket(error: Exception) -> Reason:
    """For an error in reading a ticket, before its owner was asked."""
    is_damaged = type(error) is errors.TicketError
    return "damaged" if is_damaged else reason_for(error, "peer_unreachable")

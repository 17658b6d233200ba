"""Which windows and recurrent states are worth storing. Losing any of them costs only time."""

from collections.abc import Iterable, Iterator

from kvferry.kv.resuming import Group, Replay

# From the first token to the last at which a prompt should be able to resume. Both count.
Span = tuple[int, int]

# A question after a shared document branches off near the end of the prompt.
_TAIL_TOKENS = 256
_WINDOWS_BETWEEN_SNAPSHOTS = 8
_MAX_REPLAYED_SHARE = 0.15
# Any sooner, that share would put snapshots so close that they held most of the tokens.
_WINDOWS_BEFORE_SNAPSHOTS = 15
_STATE_AS_WINDOW_TOKENS = 128


def resume_spans(
    group: Group,
    step: int,
    after: int,
    stop: int,
    *,
    branch: int = 0,
    is_end: bool,
    replay: Replay | None = None,
) -> list[Span]:
    """Where a text of `stop` tokens should be resumable: at intervals, at `branch` and at its end.

    The intervals up to `after` have been considered before.
    """
    reach = group.reach or _STATE_AS_WINDOW_TOKENS
    tail = max(0, stop - max(step, _TAIL_TOKENS))
    if replay is None:
        interval = _round_up(_WINDOWS_BETWEEN_SNAPSHOTS * reach, step)
        points: Iterable[int] = range(interval, stop + 1, interval)
    else:
        first = _round_up(_WINDOWS_BEFORE_SNAPSHOTS * reach, step)
        points = _costly_points(replay, first, step, stop)
        if tail >= first or not _is_costly(replay, tail, step):
            tail = stop - 1  # the same prompt again computes its last token
    spans = [(at, at) for at in points if at > after]
    if after < branch <= stop:
        spans.append((branch, branch))
    return sorted([*spans, (tail, stop)] if is_end else spans)


def snapshot_ranges(group: Group, spans: Iterable[Span]) -> list[tuple[int, int]]:
    """The tokens of a window or chunk group that these spans need, with neighbours merged."""
    ranges: list[tuple[int, int]] = []
    for earliest, latest in sorted(spans):
        first = group.needed_from(earliest)
        if ranges and first <= ranges[-1][1]:
            first, before = ranges.pop()
            latest = max(latest, before)
        ranges.append((first, latest))
    return [(first, latest) for first, latest in ranges if first < latest]


def _costly_points(replay: Replay, at: int, step: int, stop: int) -> Iterator[int]:
    """Each lies where replaying from the one before would begin to cost too much."""
    while at <= stop and _is_costly(replay, at, step):
        yield at
        at = max(at + step, int(at / (1 - _MAX_REPLAYED_SHARE)) // step * step)


def _is_costly(replay: Replay, at: int, step: int) -> bool:
    """Whether a prompt that branches off within a step of `at` needs a snapshot."""
    start = max(replay.layer_starts(at)[0], replay.bounded_start(at))
    return at - start + step > _MAX_REPLAYED_SHARE * at


def _round_up(tokens: int, step: int) -> int:
    return tokens + -tokens % step

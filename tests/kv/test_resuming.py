import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.errors import LayoutError
from kvferry.kv import PAD_SLOT, Group, Replay, Resume, Stored, replay_slots, resume
from kvferry.kv.resuming import MIN_REPLAY_TOKENS, hit_step
from tests.support.groups import groups


def needed_tokens(group, stop):
    """The naive reference: each earlier token whose block the token at `stop` reads."""
    reads = {
        "full": lambda token: True,
        "window": lambda token: stop - token < group.reach,
        "chunk": lambda token: token // group.reach == stop // group.reach,
        "state": lambda token: token == stop - 1,
    }[group.kind]
    # The block that the new token goes into must be whole as well.
    blocks = {token // group.block_tokens for token in [*filter(reads, range(stop)), stop]}
    return [token for token in range(stop) if token // group.block_tokens in blocks]


@given(groups())
def test_a_group_needs_the_blocks_that_the_next_token_reads(group):
    expected = [min(needed_tokens(group, stop), default=stop) for stop in range(40)]
    assert [group.needed_from(stop) for stop in range(40)] == expected
    assert group.needed_from(np.arange(40)).tolist() == expected


def test_a_hit_ends_on_a_row_edge_of_every_stored_group():
    rebuilt = Group(row_tokens=7, is_stored=False)
    assert hit_step([Group(row_tokens=16), Group(row_tokens=24), rebuilt]) == 48


@given(st.lists(groups(), min_size=1, max_size=3), st.integers(0, 3), st.integers(0, 40), st.data())
def test_without_replay_the_hit_is_the_one_found_by_trying_every_token(chosen, steps, length, data):
    step = hit_step(chosen)
    start, stored = steps * step, []
    for group in chosen:
        gaps = data.draw(st.sets(st.integers(0, 40 // group.row_tokens), max_size=6))
        is_there = ~np.isin(np.arange(length // group.row_tokens), list(gaps))
        stored.append(Stored(group, is_there * group.row_tokens))

    def can_resume(group, lengths, at):
        lacking = [token - start for token in needed_tokens(group, at) if token >= start]
        return at % group.row_tokens == 0 and all(lengths[x // group.row_tokens] for x in lacking)

    stops = range(start, start + length + 1)
    expected = max(at for at in stops if all(can_resume(*each, at) for each in stored))
    assert resume(stored, start, start + length, step)[:3] == (expected, expected, "snapshot")


class Naive:
    """A model whose every value is a hash of exactly what it depends on."""

    def __init__(self, layers):
        self.layers, self.kept = layers, [{} for _ in layers]

    def step(self, token, is_replayed=False, depth=None):
        hidden = token
        for group, kept in zip(self.layers[:depth], self.kept, strict=False):
            if group.kind == "state":
                hidden = kept[token] = hash((kept.get(token - 1), hidden))
                continue
            if not (is_replayed and group.kind == "full"):
                kept[token] = hidden
            first = {"full": 0, "window": token - group.reach + 1}.get(group.kind)
            first = token - token % group.reach if first is None else max(0, first)
            hidden = hash((hidden, *map(kept.get, range(first, token + 1))))
        return hidden


def continues_exactly(layers, stored, plan, *, is_staged=False):
    """Whether following `plan`, with no more than `stored`, gives a cold run's next outputs."""
    cold, warm = Naive(layers), Naive(layers)
    expected = [cold.step(token) for token in range(plan.tokens + 2)]
    for group, kept, source in zip(layers, warm.kept, cold.kept, strict=True):
        lengths, size = stored[group].lengths, group.row_tokens
        stop = plan.tokens if group.kind == "full" else plan.replay_start * (plan.way == "snapshot")
        for token in range(stop):
            held, offset = lengths[token // size], token % size
            if held == offset + 1 if group.kind == "state" else held > offset:
                kept[token] = source[token]
    starts = Replay(layers).layer_starts(plan.tokens)
    for token in range(plan.replay_start, plan.tokens):
        warm.step(token, True, sum(at <= token for at in starts) if is_staged else None)
    return [warm.step(plan.tokens), warm.step(plan.tokens + 1)] == expected[-2:]


@st.composite
def damaged_stores(draw):
    size = draw(st.integers(1, 4))
    kinds = draw(
        st.lists(
            st.sampled_from(["full", "window", "window", "chunk", "state"]), min_size=1, max_size=5
        )
    )
    by_kind = {
        kind: Group(kind, draw(st.integers(2, 7)), size, size) for kind in sorted(set(kinds))
    }
    stop, stored = draw(st.integers(0, 60)), {}
    for group in by_kind.values():
        rows = stop // size + 1
        lengths = np.full(rows, size)
        if group.kind != "full":
            lengths[draw(st.integers(0, rows)) :] = 0
        for row in draw(
            st.sets(st.integers(0, rows - 1), max_size=1 if group.kind == "full" else 6)
        ):
            lengths[row] = draw(st.integers(0, size - 1))
        stored[group] = Stored(group, lengths)
    return [by_kind[kind] for kind in kinds], stored, stop


@settings(max_examples=300)
@given(damaged_stores())
def test_whatever_is_lost_the_plan_is_exact_and_no_exact_plan_is_much_cheaper(case):
    layers, stored, stop = case
    plan = resume(list(stored.values()), 0, stop, replay=Replay(layers))
    assert plan.replay_start <= plan.tokens <= stop
    assert continues_exactly(layers, stored, plan)
    assert continues_exactly(layers, stored, plan, is_staged=True)
    # Blocks load whole, and a very short replay is passed over.
    slack = MIN_REPLAY_TOKENS + layers[0].block_tokens
    for tokens in range(plan.replay_start + slack, stop + 1):
        assert not continues_exactly(
            layers, stored, Resume(tokens, plan.replay_start + slack, "exact")
        )


@pytest.mark.parametrize(
    ("windows", "reach", "replayed"), [(2, 128, 254), (12, 128, 1524), (52, 1024, 53_196)]
)
def test_exact_replay_takes_a_window_less_one_for_each_window_layer(windows, reach, replayed):
    window, full = Group("window", reach, 1, 1), Group("full", 0, 1, 1)
    stored = [Stored(full, np.ones(60_000, int)), Stored(window, np.zeros(60_000, int))]
    layers = [window, full] * windows
    assert resume(stored, 0, 60_000, replay=Replay(layers))[:3] == (
        60_000,
        60_000 - replayed,
        "exact",
    )
    bounded = resume(stored, 0, 60_000, replay=Replay(layers, bounded=True))
    assert bounded == (60_000, 60_000 - reach, "bounded", 0)
    stored[1].lengths[59_950 - reach : 59_950] = 1
    assert resume(stored, 0, 60_000, replay=Replay(layers, bounded=True))[:3] == (
        60_000,
        59_950,
        "snapshot",
    )


def test_the_control_replaying_one_token_fewer_is_wrong():
    window, full = Group("window", 5, 1, 1), Group("full", 0, 1, 1)
    stored = {full: Stored(full, np.ones(40, int)), window: Stored(window, np.zeros(40, int))}
    layers = [window, full] * 3
    assert continues_exactly(layers, stored, Resume(40, 28, "exact"))
    assert not continues_exactly(layers, stored, Resume(40, 29, "exact"))


def test_replayed_tokens_write_only_their_windows():
    kinds, plans = [Group(), Group("window", 4)], [Resume(20, 16, "bounded"), Resume(0, 0)]
    slots = np.arange(16).reshape(2, 8)
    starts, padded = replay_slots(kinds, plans, [True, True], [6, 2], [*range(16, 22), 0, 1], slots)
    assert starts.tolist() == [16, 0]
    assert padded.tolist() == [[*[PAD_SLOT] * 4, 4, 5, 6, 7], list(range(8, 16))]
    assert slots.min() == 0
    starts, padded = replay_slots(kinds, plans, [False, True], [1, 1], [39, 2], [[3, 4], [5, 6]])
    assert (starts.tolist(), padded.tolist()) == ([0, 0], [[3, 4], [5, 6]])


def test_a_replay_after_a_snapshot_sees_the_tokens_before_it():
    starts, padded = replay_slots(
        [Group()], [Resume(18, 16)], [True], [3], [16, 17, 18], [[1, 2, 3]]
    )
    assert (starts.tolist(), padded.tolist()) == ([0], [[PAD_SLOT, PAD_SLOT, 3]])


@pytest.mark.parametrize(
    ("counts", "slots"), [([2], [[1]]), ([1, 0], [[1]]), ([1], [1]), ([1], [[1], [2]])]
)
def test_a_step_whose_arrays_disagree_is_refused(counts, slots):
    with pytest.raises(LayoutError, match="Give each request"):
        replay_slots([Group()], [Resume(0, 0)], [True], counts, [0], slots)

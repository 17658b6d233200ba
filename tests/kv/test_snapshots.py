import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvferry.kv import Group, Replay, Stored, resume
from kvferry.kv.snapshots import resume_spans, snapshot_ranges
from tests.support.groups import groups


def ranges_of(group, *arguments, **options):
    return snapshot_ranges(group, resume_spans(group, *arguments, **options))


@given(
    groups(("window", "chunk"), rows=(4, 16, 48), max_reach=100),
    st.integers(1, 8),
    st.sets(st.integers(1, 150), min_size=1, max_size=4),
    st.integers(0, 150),
)
def test_snapshots_let_a_prompt_resume_where_they_promise(group, rows, pauses, branch):
    step = rows * group.row_tokens
    stops, branch = [step * pause for pause in sorted(pauses)], step * branch
    end = stops[-1]
    stored = np.zeros(end // group.row_tokens, bool)
    for after, stop in zip([0, *stops], stops, strict=False):
        ranges = ranges_of(group, step, after, stop, branch=branch, is_end=stop == end)
        edges = [edge for pair in ranges for edge in pair]
        assert edges == sorted(set(edges))
        assert all(0 <= edge <= stop for edge in edges)
        for first, last in ranges:
            stored[-(-first // group.row_tokens) : last // group.row_tokens] = True
    interval = next(at for at in range(step, 1000 + step, step) if at >= 8 * group.reach)
    for at in range(step, end + 1, step):
        if at % interval == 0 or at == branch or end - at <= max(step, 256):
            assert resume([Stored(group, stored * group.row_tokens)], 0, at, step).tokens == at


@pytest.mark.parametrize(
    ("after", "options", "expected"),
    [
        (0, {}, [(448, 512), (960, 1024)]),
        (512, {"branch": 512}, [(960, 1024)]),
        (512, {"branch": 992}, [(928, 1024)]),
        (1024, {"branch": 1504}, [(1440, 1504)]),
        (1024, {"is_end": True}, [(1184, 1504)]),
    ],
)
def test_snapshots_hold_no_more_than_they_must(after, options, expected):
    options = {"is_end": False} | options
    assert ranges_of(Group("window", 64), 16, after, 1504, **options) == expected


@pytest.mark.parametrize("windows", [1, 2, 3, 4, 12, 52])
@pytest.mark.parametrize("length", [4096, 40_960])
def test_with_replay_a_fifth_of_the_window_rows_bounds_the_work_for_any_long_prefix(
    windows, length
):
    window, full = Group("window", 128), Group()
    replay, lengths = Replay([window, full] * windows), np.zeros(length // 16, int)
    for first, stop in ranges_of(window, 16, 0, length, is_end=True, replay=replay):
        lengths[first // 16 : stop // 16] = 16
    assert lengths.sum() <= 0.2 * length
    stored = [Stored(full, np.full_like(lengths, 16)), Stored(window, lengths)]
    for shared in [2001, *range(2015, length, length // 256)]:
        plan = resume(stored, 0, shared - shared % 16, 16, replay)
        assert shared - plan.replay_start <= 0.15 * shared
    assert windows > 2 or lengths.sum() == 128  # replay alone is cheap enough

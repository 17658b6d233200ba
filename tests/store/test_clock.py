"""The TTL holds whatever happens to the host's clock or to the bucket's."""

import time

import pytest

from kvferry.store import clock
from tests.support.disk import put, running

TTL_S = 1000
YEAR_S = 365 * 86_400


class FakeTime:
    """The host's clocks, as `store.clock` sees them."""

    def __init__(self):
        self.elapsed_s = 0
        self.step_s = 0
        self._start_s = time.time()

    def time(self):
        return self._start_s + self.elapsed_s + self.step_s

    def monotonic(self):
        return self.elapsed_s

    def clock_gettime(self, _):
        return self.elapsed_s


@pytest.fixture
def fake_time(monkeypatch):
    monkeypatch.setattr(clock, "time", fake := FakeTime())
    return fake


def assert_expires_after_ttl(store, fake_time, keys):
    fake_time.elapsed_s += TTL_S - 5
    assert all(store.contains(keys))
    fake_time.elapsed_s += 10
    assert not any(store.contains(keys))


@pytest.mark.parametrize("step_s", [YEAR_S, -YEAR_S])
def test_host_clock_step_does_not_affect_ttl(disk, fake_time, step_s):
    with running(disk, ttl_s=TTL_S) as store:
        put(store, ["before"])
        fake_time.step_s = step_s
        put(store, ["during"])
        fake_time.step_s = 0
        put(store, ["after"])
        assert_expires_after_ttl(store, fake_time, ["before", "during", "after"])


def test_entries_dated_in_future_expire_after_restart(disk, fake_time):
    fake_time.step_s = YEAR_S
    with running(disk) as store:
        put(store, ["a"])
    fake_time.step_s = 0
    with running(disk, ttl_s=TTL_S) as store:
        assert_expires_after_ttl(store, fake_time, ["a"])


def test_observed_future_time_expires_nothing(fake_time):
    store_clock = clock.Clock()
    future_s = fake_time.time() + YEAR_S
    store_clock.observe(future_s)
    store_clock.correct(fake_time.time() - 1, fake_time.time() + 1)
    assert store_clock.tick_s() > future_s
    assert store_clock.now_s() == pytest.approx(fake_time.time(), abs=1e-3)


def test_correction_goes_back_before_first_tick(fake_time):
    store_clock = clock.Clock()
    correct_s = fake_time.time() - YEAR_S
    store_clock.correct(correct_s, correct_s)
    assert store_clock.tick_s() == pytest.approx(correct_s, abs=1e-3)

import pytest

from kvferry.cache.payoff import Payoff


def taught(load_s, prefill_s, tokens=1000, address="tcp://store:7470"):
    payoff = Payoff(address)
    payoff.note_prefill(tokens, prefill_s)
    for _ in range(3):
        assert payoff.is_worth_loading(tokens)
        payoff.note_load(tokens, load_s)
    return payoff


@pytest.mark.parametrize(
    ("load_s", "prefill_s", "loads"),
    [(0.1, 1, True), (1.2, 1, True), (1.5, 1, False), (0.04, 0.001, True), (0.06, 0.001, False)],
)
def test_a_load_is_given_up_only_for_a_clear_gain(load_s, prefill_s, loads):
    assert taught(load_s, prefill_s).is_worth_loading(1000) == loads


def test_a_unix_socket_or_an_unknown_pace_means_a_load():
    assert taught(9, 1, address="unix:///store").is_worth_loading(1000)
    payoff = taught(9, 1, tokens=16)
    assert [payoff.is_worth_loading(tokens) for tokens in (16, 4096)] == [False, True]
    payoff = Payoff("tcp://store:7470")
    for _ in range(3):
        payoff.note_load(1000, 9)
    assert payoff.is_worth_loading(1000)


def test_it_tries_again_and_one_fast_load_brings_loads_back():
    payoff = taught(9, 1)
    assert [payoff.is_worth_loading(1000) for _ in range(32)] == ([False] * 15 + [True]) * 2
    payoff.note_load(1000, 0.1)
    assert all(payoff.is_worth_loading(1000) for _ in range(32))

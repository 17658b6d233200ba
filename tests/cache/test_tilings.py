import pytest

import kvferry
from kvferry.cache.tilings import MAX_SHAPES, TilingList
from kvferry.kv.layout import Shard
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape
from kvferry.settings import KIB


@pytest.fixture
def store():
    with kvferry.connect(memory="1MiB") as client:
        yield client


def engine(store, heads, name="kv", model=b"model"):
    return TilingList(store, model, Shape((Group(),), ((Part(name, Shard((0,), 0, heads)),),)))


def listed(*heads):
    return [{"kv": (Shard((0,), 0, each),)} for each in heads]


def test_engines_of_one_model_see_each_others_tilings_once_each(store):
    first = engine(store, 1)
    assert first.read() == listed(1)
    assert engine(store, 3, model=b"other").read() == listed(3)
    assert engine(store, 2).read() == engine(store, 1).read() == first.read() == listed(1, 2)


def test_an_engine_lists_itself_again_when_the_store_has_lost_it(store):
    first = engine(store, 1)
    first.read()
    store.clear()
    first.read()
    assert engine(store, 2).read() == listed(1, 2)


def test_a_list_that_is_read_outlives_newer_entries(store):
    engine(store, 1).read()
    reader = engine(store, 2)
    for index in range(8):
        assert reader.read() == listed(1, 2)
        assert store.put([str(index)], [bytes(300 * KIB)]) == [True]


def test_an_engine_that_loses_the_race_for_a_slot_takes_the_next(store, monkeypatch):
    put = store.put

    def overtaken(keys, rows):
        monkeypatch.setattr(store, "put", put)
        engine(store, 1).read()
        return put(keys, rows)

    monkeypatch.setattr(store, "put", overtaken)
    assert engine(store, 2).read() == listed(1, 2)


@pytest.mark.parametrize("value", [b"", b"\xc1", b"\x81\xa2kv\x01"])
def test_a_damaged_slot_is_passed_over(store, value):
    store.put([b"tilingsmodel\0"], [value])
    assert engine(store, 1).read() == listed(1)
    assert store.contains([b"tilingsmodel\1"]) == [True]


def test_a_full_list_or_store_leaves_a_newcomer_unlisted(store, monkeypatch):
    for heads in range(1, MAX_SHAPES + 1):
        engine(store, heads).read()
    assert engine(store, 99).read() == listed(*range(1, MAX_SHAPES + 1))
    monkeypatch.setattr(store, "put", lambda *_: [False])
    assert engine(store, 1, model=b"other").read() == []


def test_an_engine_whose_entries_cannot_be_loaded_is_named_once(store, caplog):
    ours = engine(store, 1)
    engine(store, 2).read()
    engine(store, 1, name="fp8").read()
    for _ in range(2):
        ours.read()
        ours.name_misfits()
    (message,) = caplog.messages
    assert "This engine needs kv. The other has fp8." in message

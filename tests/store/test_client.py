"""The store's contract, on each link."""

import array
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import kvferry
from kvferry import errors
from kvferry.errors import DiskError, FlushIncompleteError
from kvferry.settings import KIB, MIB
from kvferry.store.messages import MAX_KEYS, MAX_RANGES
from kvferry.transfer.protocol import failure_of
from tests.support.agents import random_bytes
from tests.support.interrupts import fail_thread_starts
from tests.support.waiting import eventually


def names(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def memory_status(store):
    return store.status()["tiers"]["memory"]


@pytest.mark.parametrize(
    ("count", "size"), [(0, 8), (3, 0), (5000, 33), (40, 70_001), (2, 5 * MIB)]
)
def test_rows_come_back(store, count, size):
    keys, rows = names("k", count), random_bytes((count, size))
    assert store.put(keys, rows) == [True] * count
    back = np.zeros_like(rows)
    assert store.get(keys[::-1], into=back[::-1]) == [True] * count
    assert np.array_equal(back, rows)
    assert store.get(keys) == [row.tobytes() for row in rows]
    assert store.link == store.expected_link


def test_any_kind_of_row(store):
    tensor = torch.arange(12, dtype=torch.bfloat16).view(3, 4).T
    rows = [b"", b"a", bytearray(b"bc"), memoryview(b"defg")[::2], array.array("h", [1]), tensor]
    store.put(names("k", 6), rows)
    assert store.get(names("k", 5)) == [b"", b"a", b"bc", b"df", b"\x01\x00"]
    targets = [bytearray(2), torch.zeros(4, 6, dtype=torch.bfloat16)[:, ::2]]
    assert store.get(["k2", "k5"], into=targets) == [True, True]
    assert targets[0] == b"bc"
    assert torch.equal(targets[1], tensor)


def test_misses_leave_their_rows_alone(store):
    store.put(["b"], [b"22"])
    rows = np.full((3, 2), 9, np.uint8)
    assert store.get(["a", "b", "c"], into=rows) == store.contains([*"abc"]) == [False, True, False]
    assert rows.tolist() == [[9, 9], [50, 50], [9, 9]]
    assert store.get(["a", "b"]) == [None, b"22"]
    assert (memory_status(store)["hits"], memory_status(store)["misses"]) == (2, 3)


def test_the_first_value_stays_until_it_is_deleted(store):
    assert store.put(["k", "k"], [b"first", b"second"]) == [True, True]
    assert store.put(["k", "other"], [b"third", b"x"]) == [True, True]
    assert store.get([b"k", "other"]) == [b"first", b"x"]
    assert store.delete(["k", "never"]) == [True, False]
    store.put(["k"], [b"fourth"])
    assert store.get(["k"]) == [b"fourth"]


def test_keys_of_any_length_and_content_stay_apart(store):
    keys = [
        "",
        "\0",
        "a",
        "a\0",
        "A",
        "é",
        "\ud800",
        b"\xff",
        *("x" * n for n in (127, 128, 129, 9999)),
    ]
    values = [str(index).encode() for index in range(len(keys))]
    store.put(keys, values)
    assert [store.get([key])[0] for key in keys] == values


def test_namespaces_are_separate(store):
    with kvferry.connect(store.address, namespace="other") as other:
        store.put(["k"], [b"ours"])
        other.put(["k", "l"], [b"theirs", b""])
        assert (store.get(["k", "l"]), other.get(["k"])) == ([b"ours", None], [b"theirs"])
        assert other.clear() == 2
        assert (store.contains(["k"]), other.contains(["k"])) == ([True], [False])


def test_a_row_of_the_wrong_size_raises_before_anything_is_written(store):
    store.put(["a", "b"], [b"1234", b"12345"])
    rows = np.zeros((2, 4), np.uint8)
    with pytest.raises(errors.LayoutError, match="Row 1 has 4 bytes, but its entry has 5"):
        store.get(["a", "b"], into=rows)
    assert not rows.any()
    eventually(lambda: memory_status(store)["pinned_bytes"] == 0)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda store: store.put("key", [b"a", b"b", b"c"]), errors.BadKeyError),
        (lambda store: store.put(["a", 1], [b"a", b"b"]), errors.BadKeyError),
        (lambda store: store.put(["a", "b"], [b"a"]), errors.LayoutError),
        (lambda store: store.put(["a"], ["text"]), errors.LayoutError),
        (lambda store: store.put(["a", "b"], b"xy"), errors.LayoutError),
        (lambda store: store.get(["kept"], into=[b"x"]), errors.ReadOnlyError),
        (lambda store: store.contains([""] * (MAX_KEYS + 1)), errors.LimitError),
        (lambda store: store.put([*"ab"], [b"a", bytes(16 * MIB + 1)]), errors.EntryTooLargeError),
    ],
)
def test_bad_calls_change_nothing(store, call, error):
    store.put(["kept"], [b"1"])
    with pytest.raises(error):
        call(store)
    assert store.get(["kept", "a"]) == [b"1", None]


def test_a_closed_client_says_so(store):
    store.close()
    with pytest.raises(errors.ClosedError):
        store.contains(["a"])


def test_an_entry_may_take_the_whole_budget(store):
    store.put(names("small", 1000), random_bytes((1000, 100)))
    value = random_bytes(16 * MIB).tobytes()
    assert store.put(["whole"], [value]) == [True]
    assert store.get(["whole"]) == [value]


def test_tails_are_evicted_before_their_prefixes(store):
    rows, chain = random_bytes((20, MIB)), names("chain", 20)
    store.put(chain[:6], rows[:6])
    store.put(chain[:10], rows[:10])
    store.put(names("other", 9), rows[:9])
    assert store.contains(chain[:10]) == [True] * 7 + [False] * 3
    assert store.put(chain, rows) == [True] * 16 + [False] * 4
    store.get(chain[:16])
    store.put(["one more"], rows[:1])
    assert store.contains(chain[:16]) == [True] * 15 + [False]


def test_a_stored_tail_gives_way_to_its_prefix(store):
    rows, chain = random_bytes((17, MIB)), names("chain", 17)
    store.put(chain[1:], rows[1:])
    assert store.put([*chain, "short"], [*rows, b"x"]) == [True] * 16 + [False] * 2
    assert store.contains(chain) == [True] * 16 + [False]


def test_threads_that_evict_each_other_never_read_wrong_bytes(store):
    values = [random_bytes(index * 7 * KIB + index, index).tobytes() for index in range(100)]

    def churn(seed):
        hits = 0
        for chosen in np.random.default_rng(seed).integers(0, 100, (40, 4)):
            keys = [str(index) for index in chosen]
            store.put(keys[:2], [values[index] for index in chosen[:2]])
            for index, value in zip(chosen, store.get(keys), strict=True):
                assert value in (None, values[index])
                hits += value is not None
            store.delete(keys[3:])
        return hits

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(churn, range(8))) > 400
    assert memory_status(store)["evictions"] > 0
    store.clear()
    eventually(lambda: memory_status(store)["used_bytes"] == 0)


def test_a_put_is_visible_only_once_it_is_confirmed(store):
    row = bytearray(b"copied")

    def confirm():
        row[:] = b"reused"
        return store.contains(["k"]) == [False]

    assert store.put(["k"], [row], confirm=confirm) == [True]
    assert store.get(["k"]) == [b"copied"]


@pytest.mark.parametrize(
    ("confirm", "error"),
    [(lambda: False, errors.TransferCancelledError), (lambda: 1 / 0, ZeroDivisionError)],
)
def test_an_unconfirmed_put_stores_nothing_and_frees_its_room(store, confirm, error):
    store.put(["kept"], [b"1"])
    used_bytes = memory_status(store)["used_bytes"]
    with pytest.raises(error):
        store.put(["kept", "k"], [b"2", bytes(MIB)], confirm=confirm)
    eventually(lambda: memory_status(store)["pinned_bytes"] == 0)
    assert memory_status(store)["used_bytes"] == used_bytes
    assert store.get(["kept", "k"]) == [b"1", None]


def test_ranges_read_what_slices_would(store):
    values = [random_bytes(size, size).tobytes() for size in (70_001, 0, 5, 300)]
    store.put([*"abcd"], values)
    scattered = np.sort(np.random.default_rng(0).integers(0, 80_000, 400)).reshape(-1, 2)
    for ranges in ([(0, 0)], [(1, 3), (3, 4), (9, 9), (200, 400)], [(4, 2**63 - 1)], scattered):
        first, *rest = [b"".join(value[slice(*pair)] for pair in ranges) for value in values]
        assert store.get([*"a?bcd"], ranges=ranges) == [first, None, *rest]
    rows = np.zeros((2, 3), np.uint8)
    assert store.get(["?", "d"], into=rows, ranges=[(1, 2), (7, 9)]) == [False, True]
    assert rows.tobytes() == bytes(3) + values[3][1:2] + values[3][7:9]


def test_bad_ranges_are_refused_and_pin_nothing(store):
    store.put(["k"], [b"0123456789"])
    misordered = [(-1, 2)], [(3, 2)], [(0, 4), (3, 6)], [(5, 6), (0, 1)], [(1, -(2**63))]
    malformed = (0, 2), [(0, 1, 2)], [(0, 1), (2,)], [(0, 1.5)], [(0, 2**63)], "02", 2
    for ranges in misordered + malformed:
        with pytest.raises(errors.LayoutError, match="Give ranges"):
            store.get(["k"], ranges=ranges)
    with pytest.raises(errors.LimitError, match="fewer keys"):
        store.get(["k"] * 4096, ranges=[(0, 0)] * (MAX_RANGES // 4096 + 1))
    assert memory_status(store)["pinned_bytes"] == 0
    assert store.get(["k"], ranges=[(2, 4)]) == [b"23"]


@pytest.mark.parametrize("refresh", [False, True])
def test_asking_puts_off_eviction_only_with_refresh(store, refresh):
    value = bytes(6 * MIB)
    store.put(["old"], [value])
    store.put(["newer"], [value])
    assert store.contains(["old", "never"], refresh=refresh) == [True, False]
    assert (memory_status(store)["hits"], memory_status(store)["misses"]) == (0, 0)
    store.put(["newest"], [value])
    assert store.contains(["old", "newer"]) == [refresh, not refresh]
    eventually(lambda: memory_status(store)["pinned_bytes"] == 0)


@pytest.mark.parametrize(
    ("error", "expected_mark"),
    [(FlushIncompleteError("stuck"), b"first put"), (DiskError("lost"), b"")],
    ids=["stuck", "lost"],
)
def test_a_retried_flush_covers_the_same_puts_unless_their_loss_was_reported(
    server, address, error, expected_mark
):
    with (
        kvferry.connect(address) as client,
        mock.patch.object(server.tiers, "mark", return_value=b"first put"),
        mock.patch.object(server.tiers, "flush", side_effect=[error, None]) as flush_tiers,
    ):
        client.put(["key"], [b"value"])
        with pytest.raises(type(error)):
            client.flush()
        client.flush()
    assert flush_tiers.call_args.args[0] == expected_mark
    assert failure_of(error).error == "DiskError"  # the name that every release knows


def test_a_collected_client_is_closed_even_if_no_thread_could_start_then(server, address):
    first_client, second_client = kvferry.connect(address), kvferry.connect(address)
    with fail_thread_starts():
        del first_client
    del second_client
    eventually(lambda: server.status()["connections"] == 0)

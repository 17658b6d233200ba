import pickle
import threading

import numpy as np
import pytest

from kvferry.telemetry import TransferStats, transfers

MB = 1 << 20


def with_rows(*rows):
    stats = TransferStats()
    for row in rows:
        stats.record_transfer(*row)
    return stats


def test_the_keys_and_rules_of_reduce():
    reduced = with_rows((0.001, MB, 4), (np.float32(0.002), np.int64(2 * MB), 6)).reduce()
    assert list(reduced.items()) == [
        ("Num successful transfers", 2),
        ("Avg xfer time (ms)", 1.5),
        ("P90 xfer time (ms)", 1.9),
        ("Avg MB per transfer", 1.5),
        ("Throughput (MB/s)", 1000),
        ("Avg number of descriptors", 5),
        ("Num failed transfers", 0),
        ("Num failed recvs", 0),
        ("Num KV expired reqs", 0),
    ]
    assert {type(value) for value in reduced.values()} == {int, float}
    assert with_rows((3, 1, 1), (1, 1, 1)).reduce()["P90 xfer time (ms)"] == 2800
    thirds = with_rows((0, MB, 1), (0, 0, 0), (0, 0, 0)).reduce()
    assert (thirds["Avg MB per transfer"], thirds["Avg number of descriptors"]) == (0.333, 0.3)
    assert thirds["Throughput (MB/s)"] == 0


def test_failures_add_no_row():
    stats = TransferStats()
    assert stats.is_empty()
    stats.record_failed_transfer()
    stats.record_failed_recv()
    stats.record_failed_recv()
    stats.record_kv_expired_req()
    assert not stats.is_empty()
    assert list(stats.data.values()) == [[], [], [], [1], [1, 1], [1]]
    assert list(stats.reduce().values()) == [0, 0, 0, 0, 0, 0, 1, 2, 1]


def test_aggregating_rebuilding_and_pickling():
    stats = with_rows((1, 2, 3)).aggregate(with_rows((4, 5, 6))).aggregate(TransferStats())
    assert list(stats.data.values()) == [[1, 4], [2, 5], [3, 6], [], [], []]
    assert TransferStats(None).data == TransferStats({}).data == TransferStats().data
    for copy in TransferStats(data=stats.data), pickle.loads(pickle.dumps(stats)):
        assert copy.data == stats.data
        copy.record_transfer(7, 8, 9)
        assert (copy.num_successful_transfers, stats.num_successful_transfers) == (3, 2)


def test_snapshots_lose_no_row_and_never_change():
    stats, snapshots = TransferStats(), []
    writers = [
        threading.Thread(target=lambda: [stats.record_transfer(1, 2, 3) for _ in range(10_000)])
        for _ in range(4)
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers) or not stats.is_empty():
        if not (snapshot := stats.clone_and_reset()).is_empty():
            snapshots.append((snapshot, snapshot.num_successful_transfers))
    assert sum(rows for _, rows in snapshots) == 40_000
    for snapshot, rows in snapshots:
        assert [len(snapshot.data[name]) for name in transfers.COLUMNS] == [rows] * 3


def test_rows_past_the_cap_fold_into_totals(monkeypatch):
    rows = [(number / 1000, number * MB, number) for number in range(1000)]
    expected = with_rows(*rows).reduce() | {"Num failed recvs": 1000}
    monkeypatch.setattr(transfers, "MAX_ROWS", 16)
    halves = with_rows(*rows[:500]), with_rows(*rows[500:])
    for _ in rows:
        halves[1].record_failed_recv()
    stats = TransferStats(halves[0].aggregate(halves[1]).data)
    assert max(map(len, stats.data.values())) <= 16
    assert stats.reduce() == expected | {"P90 xfer time (ms)": pytest.approx(995, abs=5)}

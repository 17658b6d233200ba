"""Statistics of hand-offs, with the keys and methods of vLLM's Mooncake connector."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from kvferry.native.interrupts import Mutex

MAX_ROWS = 1 << 16
COLUMNS = "transfer_duration", "bytes_transferred", "num_descriptors"
FAILURES = "num_failed_transfers", "num_failed_recvs", "num_kv_expired_reqs"
FOLDED = "folded"  # the number of rows that were folded, then the sum of each column

_MB = 1 << 20


class TransferStats:
    """Thread-safe. Past MAX_ROWS the oldest rows fold into totals, which only P90 leaves out."""

    def __init__(self, data: Mapping[str, Sequence[Any]] | None = None) -> None:
        self._lock = Mutex()
        self.data = _no_rows()
        self._extend(data or {})

    def record_transfer(self, duration_s: float, total_bytes: int, num_descs: int) -> None:
        row = float(duration_s), int(total_bytes), int(num_descs)
        with self._lock:
            data = self.data
            # No calls, since an interrupt between them would leave columns of different lengths.
            data["transfer_duration"] += row[0:1]
            data["bytes_transferred"] += row[1:2]
            data["num_descriptors"] += row[2:3]
            if len(data["num_descriptors"]) > MAX_ROWS:
                self._fold()

    def record_failed_transfer(self) -> None:
        self._extend({"num_failed_transfers": [1]})

    def record_failed_recv(self) -> None:
        self._extend({"num_failed_recvs": [1]})

    def record_kv_expired_req(self) -> None:
        self._extend({"num_kv_expired_reqs": [1]})

    @property
    def num_successful_transfers(self) -> int:
        with self._lock:
            return len(self.data["transfer_duration"]) + int(self.data.get(FOLDED, [0])[0])

    def is_empty(self) -> bool:
        with self._lock:
            return not any(self.data.values())

    def to_dict(self) -> dict[str, list[Any]]:
        """A copy of `data` whose columns have equal lengths, whatever other threads do."""
        with self._lock:
            return {name: list(values) for name, values in self.data.items()}

    def reset(self) -> None:
        self.clone_and_reset()

    def clone_and_reset(self) -> Self:
        snapshot = type(self)()
        with self._lock:
            snapshot.data, self.data = self.data, snapshot.data
        return snapshot

    def aggregate(self, other: "TransferStats") -> Self:
        self._extend(other.to_dict())
        return self

    def reduce(self) -> dict[str, int | float]:
        data = self.to_dict()
        rows, seconds, nbytes, descriptors = totals_of(data)
        p90_s = _percentile(data["transfer_duration"], 0.9)
        return {
            "Num successful transfers": rows,
            "Avg xfer time (ms)": rows and round(seconds / rows * 1e3, 3),
            "P90 xfer time (ms)": rows and round(p90_s * 1e3, 3),
            "Avg MB per transfer": rows and round(nbytes / _MB / rows, 3),
            "Throughput (MB/s)": seconds and round(nbytes / _MB / seconds, 3),
            "Avg number of descriptors": rows and round(descriptors / rows, 1),
            "Num failed transfers": sum(data["num_failed_transfers"]),
            "Num failed recvs": sum(data["num_failed_recvs"]),
            "Num KV expired reqs": sum(data["num_kv_expired_reqs"]),
        }

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.to_dict(),)  # a lock cannot be pickled

    def _extend(self, data: Mapping[str, Sequence[Any]]) -> None:
        with self._lock:
            for name in COLUMNS:
                kind = float if name == "transfer_duration" else int
                self.data[name] += map(kind, data.get(name, ()))
            for name in FAILURES:
                self.data[name] += map(int, data.get(name, ()))
                if len(self.data[name]) > MAX_ROWS:
                    self.data[name] = [sum(self.data[name])]
            if FOLDED in data:
                self._add_folded(data[FOLDED])
            if len(self.data["transfer_duration"]) > MAX_ROWS:
                self._fold()

    def _fold(self) -> None:
        kept = MAX_ROWS // 2
        self._add_folded(totals_of({name: self.data[name][:-kept] for name in COLUMNS}))
        for name in COLUMNS:
            del self.data[name][:-kept]

    def _add_folded(self, totals: Sequence[Any]) -> None:
        self.data[FOLDED] = _added(self.data.get(FOLDED), totals)


def totals_of(data: Mapping[str, Sequence[Any]]) -> list[Any]:
    """The number of rows, then the sum of each column, with those that were folded."""
    totals = [len(data["transfer_duration"]), *(sum(data[name]) for name in COLUMNS)]
    return _added(data.get(FOLDED), totals)


def _added(one: Sequence[Any] | None, other: Sequence[Any]) -> list[Any]:
    return [sum(pair) for pair in zip(one, other, strict=True)] if one else list(other)


def _no_rows() -> dict[str, list[Any]]:
    return {name: [] for name in COLUMNS + FAILURES}


def _percentile(values: Sequence[float], share: float) -> float:
    """By linear interpolation. NumPy's would slow the start of `kvferry status`."""
    ordered = sorted(values) or [0.0]
    below, rest = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * rest

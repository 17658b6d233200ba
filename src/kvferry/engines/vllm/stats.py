"""What the connector adds to vLLM's log line and to its /metrics."""

from collections import Counter, deque
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Self

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry.settings import LINKS, MIB
from kvferry.telemetry.requests import HAND_OFF_FAILURES, OUTCOMES, RequestRecord, kind_of
from kvferry.telemetry.traffic import BUCKETS_S, Copy
from kvferry.telemetry.transfers import TransferStats, totals_of

# Between two log lines, past which the oldest are left out. Prometheus gets each step's apart.
MAX_RECORDS = 1 << 14
_OPERATIONS = "hand_off", "load", "save"


class SaveFailure(StrEnum):
    """Why a save did not store all of its rows. The values are metric labels."""

    STORE_UNREACHABLE = "store_unreachable"
    TIMED_OUT = "timed_out"
    REFUSED = "refused"  # the store had no room, or no node for some keys
    BLOCKS_REUSED = "blocks_reused"  # vLLM reused or reset its blocks first
    STEP_REJECTED = "step_rejected"  # its step failed, or its request left before the step ended
    NAN_LOGITS = "nan_logits"
    QUEUE_FULL = "queue_full"
    UNCACHEABLE = "uncacheable"  # the weights or the adapter changed
    ERROR = "error"


class ConnectorStats(KVConnectorStats):
    """The ranks report their copies. The scheduler reports what counts once a request."""

    def __init__(self, data: Mapping[str, Any] | None = None) -> None:
        data = data or {}
        self.transfers = TransferStats(data)
        records = msgspec.convert(data.get("records", []), list[RequestRecord])
        self.records = deque(records, MAX_RECORDS)
        self.copies = deque(msgspec.convert(data.get("copies", []), list[Copy]), MAX_RECORDS)
        self.failed_saves = Counter[str](data.get("failed_saves", {}))

    @property
    def data(self) -> dict[str, Any]:
        ours = {
            "records": list(self.records),
            "copies": list(self.copies),
            "failed_saves": dict(self.failed_saves),
        }
        return self.transfers.to_dict() | dict(msgspec.to_builtins(ours))

    def reset(self) -> None:
        self.take()

    def take(self) -> Self | None:
        """What has gathered since the last call, if anything."""
        if self.is_empty():
            return None
        taken = type(self)()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken

    def is_empty(self) -> bool:
        has_counts = self.records or self.copies or self.failed_saves
        return not has_counts and self.transfers.is_empty()

    def aggregate(self, other: Self) -> Self:
        self.transfers.aggregate(other.transfers)
        self.records += other.records
        self.copies += other.copies
        self.failed_saves += other.failed_saves
        return self

    def reduce(self) -> dict[str, int | float]:
        line, total = self.transfers.reduce(), RequestRecord()
        for operation in "load", "save":
            copies = [copy for copy in self.copies if copy.operation == operation]
            mb, seconds = sum(c.nbytes for c in copies) / MIB, sum(c.seconds for c in copies)
            line[f"Store {operation} MB"] = round(mb, 3)
            line[f"Store {operation} throughput (MB/s)"] = seconds and round(mb / seconds, 3)
        line["Failed saves"] = self.failed_saves.total()
        for record in self.records:
            total.add(record)
        line["Prompt tokens"] = total.prompt_tokens
        line |= {f"Tokens {name}": total.tokens[name] for name in OUTCOMES if name in total.tokens}
        for name, seconds in ("lookup", total.lookup_s), ("load", total.load_s):
            line[f"Avg {name} time (ms)"] = seconds and round(seconds / total.requests * 1e3, 3)
        return line


_COUNTERS = {
    "prompt_tokens": ("Prompt tokens, by what became of them.", ["kind", "outcome"]),
    "failed_hand_offs": ("Requests whose hand-off failed.", ["reason"]),
    "failed_saves": ("Saves that did not store all of their rows.", ["reason"]),
    "copy_bytes": ("Bytes that the ranks copied.", ["operation", "link"]),
    "link_fallbacks": ("Copies that used tcp within one host.", ["operation"]),
    "transferred_bytes": ("Bytes pulled from prefill engines.", []),
    "transfer_descriptors": ("Separate pieces of memory that those pulls filled.", []),
    "failed_transfers": ("Pulls from this engine that broke off.", []),
    "failed_recvs": ("Requests that came with a ticket and loaded nothing by it.", []),
    "kv_expired_reqs": ("Requests whose lease ran out with no transfer in progress.", []),
}
_HISTOGRAMS = {
    "lookup_seconds": ("How long a request waited for lookups.", []),
    "load_seconds": ("How long a request waited for its loads, if it had any.", []),
    "copy_seconds": ("The time of one rank's copy.", ["operation", "link"]),
    "transfer_seconds": ("The time of one pull from a prefill engine.", []),
}


class ConnectorMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {
            # At a restart, vLLM unregisters only the names that start as its own do.
            name: kind(
                name=f"vllm:kvferry_{name}",
                documentation=text,
                labelnames=self._labelnames + labels,
                **options,
            )
            for kind, table, options in [
                (self._counter_cls, _COUNTERS, {}),
                (self._histogram_cls, _HISTOGRAMS, {"buckets": BUCKETS_S}),
            ]
            for name, (text, labels) in table.items()
        }
        # A rate would miss the first event of a series that did not exist before it.
        for engine in self.per_engine_labelvalues:
            for name, (_, labels) in (_COUNTERS | _HISTOGRAMS).items():
                if not labels:
                    self._series(name, engine)
            for outcome in OUTCOMES:
                self._series("prompt_tokens", engine, kind_of(outcome), outcome)
            for reason in HAND_OFF_FAILURES:
                self._series("failed_hand_offs", engine, reason)
            for failure in SaveFailure:
                self._series("failed_saves", engine, failure)
            for operation in _OPERATIONS:
                self._series("link_fallbacks", engine, operation)
                for link in LINKS:
                    self._series("copy_bytes", engine, operation, link)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        stats, counts = ConnectorStats(transfer_stats_data), Counter[tuple[str, ...]]()

        def time(name: str, seconds: float, *labels: str) -> None:
            self._series(name, engine_idx, *labels).observe(seconds)

        for record in stats.records:
            time("lookup_seconds", record.lookup_s)
            if record.load_s:
                time("load_seconds", record.load_s)
            for outcome, tokens in record.tokens.items():
                counts["prompt_tokens", kind_of(outcome), outcome] += tokens
            counts.update(("failed_hand_offs", reason) for reason in record.failed_hand_offs)
        for failure, save_count in stats.failed_saves.items():
            counts["failed_saves", failure] += save_count
        for copy in stats.copies:
            time("copy_seconds", copy.seconds, copy.operation, copy.link)
            counts["copy_bytes", copy.operation, copy.link] += copy.nbytes
            counts["link_fallbacks", copy.operation] += copy.fell_back
        transfers = stats.transfers.data
        for seconds in transfers["transfer_duration"]:
            time("transfer_seconds", seconds)
        counts["transferred_bytes",], counts["transfer_descriptors",] = totals_of(transfers)[2:]
        for name in "failed_transfers", "failed_recvs", "kv_expired_reqs":
            counts[name,] = sum(transfers[f"num_{name}"])
        for (name, *labels), count in counts.items():
            if count:
                self._series(name, engine_idx, *labels).inc(count)

    def _series(self, name: str, engine: int, *labels: str) -> Any:
        return self._metrics[name].labels(*self.per_engine_labelvalues[engine], *labels)

"""How every contestant is timed: the same bytes, the same scatter, and a check of the result."""

import mmap
import statistics
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec
import numpy as np

from kvferry.bench.worker import Worker, factory_name
from kvferry.errors import KVFerryError
from kvferry.memory.arena import HUGE_PAGE_BYTES
from kvferry.native.jit import Bytes, Ints
from kvferry.settings import KIB, MIB

BLOCK_SIZES = (4 * KIB, 32 * KIB, 2 * MIB)
ENTRY_SIZES = (64 * KIB, MIB, 8 * MIB)
BATCH_KEYS = 512

Action = Callable[[], object]


class WrongBytesError(KVFerryError):
    """A timed run did not deliver what it was given."""


class Result(msgspec.Struct):
    work: str  # "pull", "put", "get" or "lookup"
    size: int  # bytes in a block or an entry; keys for a lookup
    seconds: float  # the median
    gb_per_s: float | None = None


def private_memory(nbytes: int) -> Bytes:
    """Memory such as an engine allocates itself: in huge pages if possible, and resident."""
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(mapping, np.uint8)
    memory = raw[-raw.ctypes.data % HUGE_PAGE_BYTES :][:nbytes]
    memory.fill(0)
    return memory


def payload(nbytes: int) -> Bytes:
    """The same random bytes in every process."""
    return np.random.PCG64(nbytes).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


def median_seconds(
    action: Action,
    repeats: int,
    *,
    before_each: Action = lambda: None,
    before_last: Action = lambda: None,
) -> float:
    """After two warm-up runs. Wipe the target `before_last`, so that a timed run is checked."""
    times = []
    for remaining in reversed(range(repeats + 2)):
        before_each()
        if not remaining:
            before_last()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def spin_forever() -> None:
    """Starts a thread that never lets go of the GIL willingly, like an engine's scheduler."""

    def spin() -> None:
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()


class TransferEnd(ABC):
    """One of two processes. Side 0 is timed, and receives unless it `pushes`."""

    pushes = False

    def __init__(self, side: int, total_bytes: int, options: dict[str, Any]) -> None:
        self.side, self.total_bytes, self.options = side, total_bytes, options
        self.memory = self.new_memory(2 * total_bytes)

    def new_memory(self, nbytes: int) -> Bytes:
        return private_memory(nbytes)

    @abstractmethod
    def connect(self, far: Worker) -> None:
        """Called on side 0, once."""

    @abstractmethod
    def prepare(self, far: Worker, block_bytes: int) -> Action:
        """Called on side 0. The action moves every block once."""

    def rows(self, block_bytes: int) -> Bytes:
        count = 2 * (self.total_bytes // block_bytes)
        return self.memory[: count * block_bytes].reshape(count, block_bytes)

    def slots(self, block_bytes: int, side: int | None = None) -> Ints:
        """Every other block in a random order, so that no two can be merged."""
        random = np.random.default_rng(self.side if side is None else side)
        return 2 * random.permutation(self.total_bytes // block_bytes)

    def _blocks(self, block_bytes: int) -> Bytes:
        return payload(self.total_bytes // block_bytes * block_bytes).reshape(-1, block_bytes)

    def wipe(self) -> None:
        self.memory.fill(0)

    def fill(self, block_bytes: int) -> None:
        self.rows(block_bytes)[self.slots(block_bytes)] = self._blocks(block_bytes)

    def holds_payload(self, block_bytes: int) -> bool:
        rows = self.rows(block_bytes)
        arrived = np.array_equal(rows[self.slots(block_bytes)], self._blocks(block_bytes))
        return arrived and not rows[1::2].max()


def time_transfers(
    kind: type[TransferEnd],
    options: dict[str, Any],
    sizes: Sequence[int],
    total_bytes: int,
    repeats: int,
) -> Iterator[Result]:
    with Worker(factory_name(kind), 1, total_bytes, options) as far:
        near = kind(0, total_bytes, options)
        near.connect(far)
        source: Any = near if near.pushes else far
        target: Any = far if near.pushes else near
        for size in sizes:
            source.fill(size)
            move = near.prepare(far, size)
            seconds = median_seconds(move, repeats, before_last=target.wipe)
            if not target.holds_payload(size):
                raise WrongBytesError(f"{kind.__name__} delivered wrong blocks of {size} bytes.")
            yield Result("pull", size, seconds, total_bytes // size * size / seconds / 1e9)


class StoreClient(ABC):
    """A client of a store that runs in another process, which it starts and stops."""

    def __init__(self, total_bytes: int, options: dict[str, Any]) -> None:
        self.options = options
        memory = self.start(2 * total_bytes)
        self.source, self.target = memory[:total_bytes], memory[total_bytes:]

    @abstractmethod
    def start(self, nbytes: int) -> Bytes:
        """Starts the store, and returns the client's memory."""

    @abstractmethod
    def prepare(self, entry_bytes: int, keys: list[str]) -> tuple[Action, Action]:
        """Actions that put `source` and get it into `target`, as one entry for each key."""

    @abstractmethod
    def count_present(self, keys: list[str]) -> int: ...

    @abstractmethod
    def clear(self) -> object: ...

    @abstractmethod
    def close(self) -> None: ...

    def wipe(self) -> None:
        self.target.fill(0)

    def after_lookup(self) -> None:  # noqa: B027 - most lookups leave nothing behind
        """Undoes a lookup's side effects. It is not timed."""


def batches(count: int) -> list[slice]:
    return [slice(start, start + BATCH_KEYS) for start in range(0, count, BATCH_KEYS)]


def time_store(
    kind: type[StoreClient],
    options: dict[str, Any],
    sizes: Sequence[int],
    total_bytes: int,
    repeats: int,
) -> Iterator[Result]:
    with closing(kind(total_bytes, options)) as client:
        client.source[:] = payload(total_bytes)
        for size in sizes:
            keys = [f"{index:064x}" for index in range(total_bytes // size)]
            nbytes = len(keys) * size
            put, get = client.prepare(size, keys)
            seconds = median_seconds(put, repeats, before_each=client.clear)
            yield Result("put", size, seconds, nbytes / seconds / 1e9)
            seconds = median_seconds(get, repeats, before_last=client.wipe)
            if not np.array_equal(client.source[:nbytes], client.target[:nbytes]):
                raise WrongBytesError(f"{kind.__name__} returned wrong entries of {size} bytes.")
            yield Result("get", size, seconds, nbytes / seconds / 1e9)
            if size == sizes[0]:
                yield _time_lookups(client, keys[:BATCH_KEYS], 20 * repeats)


def _time_lookups(client: StoreClient, keys: list[str], repeats: int) -> Result:
    def look_up() -> None:
        if client.count_present(keys) != len(keys):
            raise WrongBytesError(f"{type(client).__name__} lost keys.")

    seconds = median_seconds(look_up, repeats, before_each=client.after_lookup)
    client.after_lookup()
    return Result("lookup", len(keys), seconds)

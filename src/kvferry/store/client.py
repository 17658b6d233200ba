"""The store's client. On one host it copies straight to and from the store's arena."""

import _thread
import contextlib
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sized
from typing import Any, Self, overload

import numpy as np

from kvferry.errors import (
    ClosedError,
    DiskError,
    LayoutError,
    LimitError,
    TransferCancelledError,
)
from kvferry.memory.pages import require_writable
from kvferry.memory.rows import Rows, as_rows, blank_bytes
from kvferry.memory.sites import Site, await_work, work_so_far
from kvferry.native.jit import Bytes
from kvferry.native.tasks import register_cancel_callback
from kvferry.settings import Settings
from kvferry.store.loans import borrowed, present, require_fit, sizes_from
from kvferry.store.masks import Mask, select_keys
from kvferry.store.messages import (
    MAX_RANGES,
    MISSING,
    Ages,
    Announce,
    Clear,
    Cleared,
    Commit,
    Contains,
    Delete,
    Flags,
    Flush,
    Inquire,
    Keys,
    Lookup,
    Report,
    Reserve,
    Tally,
    Times,
    Whereabouts,
    namespace_id,
    pack_keys,
)
from kvferry.transfer import borrowing
from kvferry.transfer.abort import Abort
from kvferry.transfer.address import Address
from kvferry.transfer.handshake import process_name
from kvferry.transfer.peer import Peer
from kvferry.transfer.pool import Session
from kvferry.transfer.protocol import Done, Message
from kvferry.transfer.routing import Memory, Route, choose_route

KeyList = Iterable[str | bytes]

# The arguments of `_close` for clients that were garbage-collected while open.
_pending_closes: deque[tuple[dict[int, Peer], Callable[[], None]]] = deque()


class Store:
    """Thread-safe. It connects on first use, and again after a fault, a restart or a fork.

    The keys of one call are taken for a chain: later ones are evicted before earlier ones.
    """

    def __init__(
        self, address: Address, settings: Settings, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self.address = str(address)
        self.settings = settings
        self.link: str | None = None  # what the latest put or get used
        self.link_reason, self.fell_back = "", False
        self._namespace = namespace_id(settings.namespace)
        self._peers: dict[int, Peer] = {}  # by process id
        self._target = address
        self._mark = b""  # of the first put since the last flush
        self._closer = weakref.finalize(self, _close_in_background, self._peers, on_close)
        self._closer.atexit = False

    def put(
        self,
        keys: KeyList,
        rows: Any,
        *,
        confirm: Callable[[], bool] | None = None,
        after: str | bytes | None = None,
    ) -> list[bool]:
        """Per key, whether it is now stored. A key that exists keeps its first value.

        `confirm` is asked after the copy whether the rows were left alone during it. If it says
        no, nothing is stored and TransferCancelledError is raised. New entries leave memory before
        the key `after`, in place of forming a chain. A put larger than the store's memory is copied
        and confirmed in parts, and the parts that were confirmed stay.
        """
        packed = pack_keys(self._namespace, keys)
        source = as_rows(rows, len(packed.lengths))
        anchor = None if after is None else pack_keys(self._namespace, [after])
        await_work(work_so_far(source.site))
        return self.put_packed(packed, source, confirm, anchor)

    def put_packed(
        self,
        keys: Keys,
        rows: Rows,
        confirm: Callable[[], bool] | None = None,
        after: Keys | None = None,
        stamp: bytes = b"",
    ) -> list[bool]:
        """`put`, once its arguments are checked and the rows' GPU has finished with them."""
        peer = self._peer()

        def write_rows(session: Session) -> tuple[list[bool], bool]:
            """Return which keys are stored, and whether another round could store more."""
            route = self._route(peer, session, rows.site, writing=True)
            request = Reserve(keys, rows.sizes.tobytes(), route.view is not None, after)
            with borrowed(peer, session, request) as (loan, sizes, leased):
                borrowing.write(session, route, loan, rows.kept(sizes))
                if confirm and not confirm():
                    raise TransferCancelledError(
                        "The put was not confirmed, so its copy was discarded."
                    )
                session.channel.call(Commit(loan.lease, stamp), Done)
            self._note_route(route)
            self._mark = self._mark or leased.mark
            return present(sizes), bool(leased.later)

        # With a lower tier, a put larger than memory takes several rounds. Each names every key,
        # which costs no copy for those that are stored, so that the prefix is evicted last.
        stored, has_more = _run_request(peer, write_rows)
        previous_count = 0
        while has_more and sum(stored) > previous_count:
            previous_count = sum(stored)
            stored, has_more = _run_request(peer, write_rows)
        return stored

    @overload
    def get(self, keys: KeyList, *, ranges: Any = None) -> list[bytes | None]: ...
    @overload
    def get(self, keys: KeyList, into: Any, *, ranges: Any = None) -> list[bool]: ...
    def get(self, keys: KeyList, into: Any = None, *, ranges: Any = None) -> list[Any]:
        """Bytes or None per key. With `into`, a bool per key; the rows of misses are untouched.

        `ranges` lists ascending (start, stop) pairs. Only those bytes of each entry are read.
        """
        packed = pack_keys(self._namespace, keys)
        request = Lookup(packed, None if ranges is None else _packed_ranges(ranges))
        rows = None if into is None else as_rows(into, len(packed.lengths))
        require_writable(rows is None or rows.writable)
        await_work(work_so_far(rows and rows.site))
        return self.get_packed(request, rows)

    def get_packed(self, request: Lookup, rows: Rows | None) -> list[Any]:
        answers, later = self._read(request, rows)
        if later is None:
            return answers
        # Entries on disk come in further rounds, so one call may read more than memory holds.
        merged, positions = np.array(answers, object), np.arange(len(answers))
        while later is not None:
            request = Lookup(select_keys(request.keys, later), request.ranges)
            rows, positions = rows and rows.select(later), positions[later]
            answers, later = self._read(request, rows)
            merged[positions] = np.array(answers, object)
        return list(merged)

    def _read(self, request: Lookup, into: Rows | None) -> tuple[list[Any], Mask | None]:
        """An answer for each key, and which keys to ask for again, if any."""
        peer = self._peer()
        return _run_request(peer, lambda session: self._read_rows(peer, session, request, into))

    def _read_rows(
        self, peer: Peer, session: Session, request: Lookup, into: Rows | None
    ) -> tuple[list[Any], Mask | None]:
        rows = into
        route = self._route(peer, session, rows and rows.site, writing=False)
        with borrowed(peer, session, request) as (loan, sizes, leased):
            coming = sizes_from(leased.later, request) if leased.later else None
            if rows is None:
                values, rows = blank_bytes(sizes)
            elif coming is not None:
                require_fit(rows, coming)
            require_fit(rows, sizes)
            borrowing.read(session, route, loan, rows.kept(sizes))
        self._note_route(route)
        hits = present(sizes)
        later = coming != MISSING if coming is not None and MISSING in coming else None
        if into is not None:
            return hits, later
        return [value if hit else None for value, hit in zip(values, hits, strict=True)], later

    def contains(self, keys: KeyList, *, refresh: bool = False) -> list[bool]:
        """With `refresh` it counts as a use: it puts off eviction, and prefetches from disk."""
        return self._flags(Contains(pack_keys(self._namespace, keys), refresh))

    def whereabouts(self, keys: KeyList, *, refresh: bool = False, prefetch: bool = True) -> Bytes:
        """Like `contains`, but gives each key's tier, or why it is absent: see `messages.py`.

        With `prefetch=False`, `refresh` counts as a use but reads nothing from the lower tiers.
        """
        request = Whereabouts(pack_keys(self._namespace, keys), refresh, prefetch)
        return np.frombuffer(self._call(request, Flags).flags, np.uint8)

    def report(self, tally: Tally) -> None:
        """Adds an engine's requests to the store's metrics."""
        self._call(tally, Done)

    def ages(self, keys: KeyList) -> list[float | None]:
        """Per key, the seconds since it was put, by the store's clock. It is not a use."""
        return self.ages_packed(pack_keys(self._namespace, keys))

    def ages_packed(self, keys: Keys) -> list[float | None]:
        seconds = self._call(Ages(keys), Times).seconds
        return [None if math.isnan(age) else age for age in np.frombuffer(seconds, "<f8").tolist()]

    def delete(self, keys: KeyList) -> list[bool]:
        """Per key, whether it was there."""
        return self._flags(Delete(pack_keys(self._namespace, keys)))

    def flush(self) -> None:
        """Returns when all that was put is durable in every tier.

        Raises DiskError, once, if the disk has lost any entries since those puts began. After
        any other exception, the next flush covers the same puts.
        """
        mark, self._mark = self._mark, b""
        try:
            self._call(Flush(mark), Done)
        except BaseException as error:
            if type(error) is not DiskError:  # which has reported the losses since `mark`
                self._mark = mark or self._mark
            raise

    def clear(self) -> int:
        """Removes this namespace's entries, and counts them."""
        return self._call(Clear(self._namespace), Cleared).entries

    def status(self) -> dict[str, Any]:
        """What `kvferry status --json` prints."""
        return self._call(Inquire(), Report).status

    def close(self) -> None:
        if pending := self._closer.detach():
            _close(*pending[2])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call[M: Message](self, request: Message, kind: type[M]) -> M:
        return _run_request(self._peer(), lambda session: session.channel.call(request, kind))

    def _note_route(self, route: Route) -> None:
        self.link, self.link_reason, self.fell_back = route.link, route.reason, route.fell_back

    def _flags(self, request: Contains | Delete) -> list[bool]:
        flags: list[bool] = np.frombuffer(self._call(request, Flags).flags, np.bool_).tolist()
        return flags

    def _require_open(self) -> None:
        if not self._closer.alive:
            raise ClosedError("This client is closed. Connect again.")

    def _peer(self) -> Peer:
        self._require_open()
        pid = os.getpid()
        return self._peers.get(pid) or self._peers.setdefault(
            pid, Peer([self._target], self.settings)
        )

    def _route(self, peer: Peer, session: Session, site: Site, *, writing: bool) -> Route:
        arena = session.welcome.arena
        memory = Memory([arena], [0]) if arena else Memory([], [])
        route = choose_route(peer, session, memory, site, writing=writing)
        if session.announced_link != route.link:
            session.channel.call(Announce(process_name()[:-1], route.link, route.fell_back), Done)
            session.announced_link = route.link
        return route


def _run_request[T](peer: Peer, request: Callable[[Session], T]) -> T:
    """If this is one node's part of a cluster's call, it is cancelled with that call."""
    abort = Abort()
    register_cancel_callback(abort.request)
    return peer.run_request(request, abort)


def _close(peers: dict[int, Peer], on_close: Callable[[], None]) -> None:
    if peer := peers.pop(os.getpid(), None):
        peer.close()
    on_close()


def _close_in_background(peers: dict[int, Peer], on_close: Callable[[], None]) -> None:
    """The garbage collector may run on a thread that holds a lock which closing needs."""
    _pending_closes.append((peers, on_close))
    with contextlib.suppress(RuntimeError):  # no thread could start; the next one closes it too
        _thread.start_new_thread(_close_pending, ())


def _close_pending() -> None:
    while True:
        try:
            peers, on_close = _pending_closes.popleft()
        except IndexError:
            return
        _close(peers, on_close)


def _packed_ranges(ranges: Any) -> bytes:
    if isinstance(ranges, Sized) and len(ranges) > MAX_RANGES:
        raise LimitError(f"One call reads over {MAX_RANGES:,} ranges. Ask for fewer at once.")
    try:
        pairs = np.asarray(ranges, None if len(ranges) else "<i8").astype("<i8", casting="safe")
        return pairs.reshape(len(pairs), 2).tobytes()
    except (TypeError, ValueError):
        raise LayoutError(
            "Give ranges as a list of (start, stop) pairs of whole numbers."
        ) from None

"""A client's side of a store's lease: taking it, and reading the sizes that come with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvferry.errors import LayoutError, ProtocolError
from kvferry.kv.spans import shift
from kvferry.memory.rows import Rows
from kvferry.native.jit import INTS, Ints, array, kernel
from kvferry.store.messages import MISSING, Leased, Lookup, Reserve
from kvferry.transfer.borrowing import Loan
from kvferry.transfer.peer import Peer
from kvferry.transfer.pool import Session
from kvferry.transfer.wire_arrays import ints_from


def sizes_from(data: bytes, request: Lookup | Reserve) -> Ints:
    if len(sizes := ints_from(data)) != len(request.keys.lengths):
        raise ProtocolError("The store answered for another number of keys.")
    return sizes


@contextmanager
def borrowed(
    peer: Peer, session: Session, request: Lookup | Reserve
) -> Iterator[tuple[Loan, Ints, Leased]]:
    leased = session.channel.call(request, Leased)
    sizes = sizes_from(leased.sizes, request)
    offsets = ints_from(leased.spans, columns=2)
    peer.hold(session, leased.lease, leased.ttl_s)
    try:
        yield Loan(leased.lease, b"", lambda bases: shift(offsets, bases.item(0))), sizes, leased
    finally:
        peer.let_go(session)


@kernel(INTS, INTS)
def _count_until_misfit(rows: Ints, entries: Ints) -> int:
    for index in range(len(rows)):
        if entries[index] != MISSING and entries[index] != rows[index]:
            return index
    return len(rows)


def require_fit(rows: Rows, sizes: Ints) -> None:
    if (index := _count_until_misfit(rows.sizes, sizes)) < len(sizes):
        raise LayoutError(
            f"Row {index} has {rows.sizes[index]:,} bytes, but its entry has {sizes[index]:,}. "
            "Nothing was written. Give rows of the size that was put, or call get without into."
        )


@kernel(INTS, array(np.bool_, writable=True))
def _mark_present(sizes: Ints, out: Any) -> None:
    for index in range(len(sizes)):
        out[index] = sizes[index] != MISSING


def present(sizes: Ints) -> list[bool]:
    out = np.empty(len(sizes), np.bool_)
    _mark_present(sizes, out)
    flags: list[bool] = out.tolist()
    return flags

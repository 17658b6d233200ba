"""Tries each link: between two new processes on this host, or to a peer."""

import contextlib
import os
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from kvferry.bench.cases import CASES, run_case
from kvferry.bench.harness import WrongBytesError, median_seconds, payload
from kvferry.bench.worker import WorkerError
from kvferry.errors import KVFerryError, LinkError, ProtocolError
from kvferry.settings import KIB, LINKS, MIB, Settings
from kvferry.store import admin
from kvferry.store.client import Store
from kvferry.transfer.abort import Abort
from kvferry.transfer.address import Address
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.peer import Peer
from kvferry.transfer.routing import require_reachable

_BLOCK_BYTES, _TOTAL_BYTES, _REPEATS = 256 * KIB, 32 * MIB, 3
_SHARE_OF_STORE = 32  # so that the test evicts little
_STORE_LINKS = "shm", "nixl", "tcp"


class Trial(msgspec.Struct):
    link: str
    works: bool
    gb_per_s: float | None = None
    note: str = ""  # why it does not work, or is not chosen


def try_here(link: str, settings: Settings) -> Trial:
    try:
        (result,) = run_case(CASES[link], [_BLOCK_BYTES], _TOTAL_BYTES, _REPEATS)
    except WorkerError as error:
        return Trial(link, False, note=error.reason_against(link))
    unused = nixl.obstacle(settings) if link == "nixl" else None
    if link not in settings.links:
        unused = "not among this side's links"
    return Trial(link, True, result.gb_per_s, f"not chosen: {unused}" if unused else "")


def try_peer(address: Address, settings: Settings) -> Iterator[Trial]:
    """An engine lends nothing without a ticket, so only a store's links can be timed."""
    try:
        budget = admin.status(replace(settings, store=str(address)))["tiers"]["memory"]
    except ProtocolError:
        budget = None
    with (
        contextlib.closing(Peer([address], settings)) as peer,
        peer.session(Abort()) as session,
    ):
        for link in _STORE_LINKS if budget else LINKS:
            try:
                require_reachable(link, peer, session)
                nbytes = budget and min(_TOTAL_BYTES, budget["budget_bytes"] // _SHARE_OF_STORE)
                yield Trial(link, True, nbytes and _time_store(address, settings, link, nbytes))
            except KVFerryError as error:
                yield Trial(link, False, note=str(error))


def _time_store(address: Address, settings: Settings, link: str, nbytes: int) -> float:
    own = replace(settings, links=(link,), namespace=f"doctor-{os.urandom(8).hex()}")
    size = min(nbytes, _BLOCK_BYTES)
    rows = payload(nbytes // size * size).reshape(-1, size)
    keys, target = [str(number) for number in range(len(rows))], np.zeros_like(rows)
    with Store(address, own) as store:
        try:
            if not all(store.put(keys, rows)):
                raise LinkError("the store has no room for a test")
            seconds = median_seconds(lambda: store.get(keys, into=target), _REPEATS)
        finally:
            store.clear()
    if not np.array_equal(rows, target):
        raise WrongBytesError("The entries did not come back. Try again when the store is quieter.")
    return rows.nbytes / seconds / 1e9

"""A list in the store of how each engine that serves a model divides it among its ranks.

An entry holds what one rank had. The list tells a reader with other ranks which keys to ask for.
"""

import contextlib
import logging
import time

import msgspec

from kvferry.kv.shape import Shape, Tiling
from kvferry.store.client import Store
from kvferry.telemetry.notices import Notices

MAX_SHAPES = 32
_REREAD_S = 5.0  # a slot can be evicted and taken again between two looks

logger = logging.getLogger(__name__)

Tilings = dict[str, Tiling]  # by the name of the part


class TilingList:
    def __init__(self, store: Store, model: bytes, shape: Shape) -> None:
        self._store = store
        self._slots = [b"tilings" + model + bytes([slot]) for slot in range(MAX_SHAPES)]
        self._own = shape.tilings()
        self._latest: tuple[list[bool], float, list[Tilings]] = [], 0.0, []
        self._notices = Notices(logger)

    def read(self) -> list[Tilings]:
        """Every engine's tilings. Adds this engine's, as the store may have lost them."""
        taken = self._store.contains(self._slots, refresh=True)
        was_taken, read_at, listed = self._latest
        if taken != was_taken or time.monotonic() > read_at + _REREAD_S:
            listed = self._fetch(taken)
        while self._own not in listed and not all(taken):
            slot = taken.index(False)
            if not self._store.put([self._slots[slot]], [msgspec.msgpack.encode(self._own)])[0]:
                break
            taken[slot] = True
            listed = self._fetch(taken)  # another engine may have been first to that slot
        return listed

    def _fetch(self, taken: list[bool]) -> list[Tilings]:
        slots = [slot for slot, is_taken in zip(self._slots, taken, strict=True) if is_taken]
        listed = []
        for value in filter(None, self._store.get(slots) if slots else []):
            with contextlib.suppress(msgspec.DecodeError):
                listed.append(msgspec.msgpack.decode(value, type=Tilings))
        self._latest = list(taken), time.monotonic(), listed
        return listed

    def name_misfits(self) -> list[Tilings]:
        """Logs and returns the listed engines whose entries this one cannot read."""
        misfits = [theirs for theirs in self._latest[2] if not self._own.keys() <= theirs.keys()]
        for theirs in misfits:
            self._notices.warn(
                "Another engine on this store keeps this model's KV in a form that this one "
                f"cannot load, so they share nothing. {name_difference(theirs, self._own)}"
            )
        return misfits


def name_difference(theirs: Tilings, ours: Tilings) -> str:
    def only(one: Tilings, other: Tilings) -> str:
        return "; ".join(sorted(one.keys() - other.keys())) or "nothing in its place"

    return (
        f"This engine needs {only(ours, theirs)}. The other has {only(theirs, ours)}. Give both "
        "the same attention backend, KV dtype, block size and speculative settings."
    )

"""Pages for an engine that names each one itself. A fault of the store is a miss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvferry.cache.guard import Guard
from kvferry.cache.pieces import Flags
from kvferry.store.client import Store
from kvferry.telemetry.steps import timed_stage


class NamedPages:
    """`scope` holds all that decides a page's bytes, apart from the engine's name for it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._ask_or = Guard(store).ask_or

    @timed_stage("lookup")
    def present(self, scope: str, names: Sequence[str], *, refresh: bool) -> list[bool]:
        keys = _keys(scope, names)
        return self._ask_or(lambda: self.store.contains(keys, refresh=refresh), [False] * len(keys))

    @timed_stage("load")
    def read(self, scope: str, names: Sequence[str], into: Any) -> list[bool]:
        return self._ask_or(lambda: self.store.get(_keys(scope, names), into), [False] * len(names))

    @timed_stage("load")
    def read_bytes(self, scope: str, names: Sequence[str]) -> list[bytes | None]:
        return self._ask_or(lambda: self.store.get(_keys(scope, names)), [None] * len(names))

    @timed_stage("save")
    def write(self, scope: str, names: Sequence[str], rows: Any) -> list[bool]:
        return self._ask_or(lambda: self.store.put(_keys(scope, names), rows), [False] * len(names))

    def clear(self) -> bool:
        return self._ask_or(self.store.clear, None) is not None


def _keys(scope: str, names: Sequence[str]) -> list[str]:
    return list(map(scope.__add__, names))


def leading(present: Sequence[bool]) -> int:
    return present.index(False) if False in present else len(present)


def ends_of_windows(present: Sequence[bool], window: int) -> Flags:
    """Per page, whether it and the pages before it in its window are all there."""
    places = np.arange(len(present))
    latest_gap = np.maximum.accumulate(np.where(present, -window, places))
    return places - latest_gap >= window


def ends_of_blocks(present: Sequence[bool], block: int) -> Flags:
    """Per page, whether it ends a block, and that and every earlier block's last page is there."""
    ends = np.zeros(len(present), np.bool_)
    ends[block - 1 : leading(present[block - 1 :: block]) * block : block] = True
    return ends

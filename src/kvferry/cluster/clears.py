"""The clears that a node or a client knows of.

They only accumulate, so any two sets merge in any order and no clock is involved. A node applies
a clear when its mark is news to it, and so exactly once.
"""

from collections.abc import Iterable

import msgspec
from blake3 import blake3

from kvferry.cluster.messages import Mark


class Clears:
    """Immutable. Two have the same `stamp` if they know the same."""

    def __init__(self, cluster: str, marks: Iterable[Mark] = ()) -> None:
        self._cluster = cluster
        self._serials: dict[tuple[bytes, int | None], int] = {}
        kept = []
        for mark in sorted(marks, key=_newest_first):
            if self.is_news(mark):
                self._serials[mark.origin, mark.namespace] = mark.serial
                kept.append(mark)
        self.marks = tuple(kept)
        self.stamp = blake3(msgspec.msgpack.encode((cluster, kept))).digest(16)

    def is_news(self, mark: Mark) -> bool:
        known = (self._serials.get((mark.origin, scope), -1) for scope in (mark.namespace, None))
        return mark.serial > max(known)

    def merged(self, marks: Iterable[Mark]) -> "Clears":
        news = [*filter(self.is_news, marks)]
        return Clears(self._cluster, [*self.marks, *news]) if news else self


def _newest_first(mark: Mark) -> tuple[bytes, int, int]:
    return mark.origin, -mark.serial, -1 if mark.namespace is None else mark.namespace

"""The sum of the requests that engines have told a store about."""

import threading
from collections import deque
from typing import Any

import msgspec

from kvferry.store.messages import Tally
from kvferry.telemetry.requests import RequestRecord
from kvferry.transfer.protocol import Done

_REMEMBERED_TALLIES = 4096


class Ledger:
    """Thread-safe. An engine that got no answer sends its tally again, and it counts once."""

    def __init__(self) -> None:
        self._total = RequestRecord()
        self._latest: deque[bytes] = deque(maxlen=_REMEMBERED_TALLIES)
        self._lock = threading.Lock()

    def add(self, tally: Tally) -> Done:
        with self._lock:
            if tally.id not in self._latest:
                self._latest.append(tally.id)
                self._total.add(tally.total)
        return Done()

    def status(self) -> dict[str, Any]:
        with self._lock:
            return dict(msgspec.to_builtins(self._total))

"""One file of events, to which every process appends. A kill loses none of them."""

import os
import time
from typing import NamedTuple

import msgspec

# Besides the ends of operations, a lane reports these.
ALIVE, RESTING, FAILURE = "alive", "resting", "failure"
FLUSHED = "flushed"  # its outcome lists the keys, separated by commas
INJECTED_ERROR = "injected error"  # its route is the kind of fault
_START = b"\t"


class Event(NamedTuple):
    at: float
    who: str
    kind: str  # such as "get"
    route: str  # a store or a link
    outcome: str  # "ok", "miss", "cancelled", or what went wrong


class Journal:
    def __init__(self, plan):
        self._fd = os.open(plan.path("journal"), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._read_bytes = 0

    def write(self, who, kind, route="", outcome=""):
        event = Event(round(time.monotonic(), 4), who, kind, route, outcome)
        os.write(self._fd, _START + msgspec.json.encode(event) + b"\n")

    def write_injected_error(self, who, fault_kind):
        self.write(who, INJECTED_ERROR, fault_kind)

    def news(self):
        data = os.pread(self._fd, os.fstat(self._fd).st_size - self._read_bytes, self._read_bytes)
        whole = data[: data.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        # A kill can cut a line short where it crosses a page. The next event then follows at once.
        lines = (line.rpartition(_START)[2] for line in whole.splitlines())
        return [msgspec.json.decode(line, type=Event) for line in lines]

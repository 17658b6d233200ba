"""Pins an arena, so that GPUs can copy straight to and from it."""

import math
import time
import weakref
from typing import NamedTuple

import numpy as np

from kvferry.errors import DeviceError
from kvferry.memory.arena import Mapping
from kvferry.memory.gpu import driver
from kvferry.memory.gpu.context import Context
from kvferry.native.interrupts import DaemonThread, Mutex
from kvferry.native.jit import Ints
from kvferry.settings import MIB

# The engine's own calls may wait behind one of these, so each is short.
STEP_BYTES = 64 * MIB

_RETRY_S = 60.0


class _State(NamedTuple):
    obstacle: str  # empty once it is pinned
    retry_at: float = math.inf


_UNDER_WAY = _State("it is still being pinned")

_states: "weakref.WeakKeyDictionary[Mapping, _State]" = weakref.WeakKeyDictionary()
_lock = Mutex()


def pin(context: Context, mapping: Mapping) -> str:
    """Empty once it is pinned, for every GPU; else why not. A large one gets a thread."""
    with _lock:
        if mapping in _states and time.monotonic() < _states[mapping].retry_at:
            return _states[mapping].obstacle
        if mapping.nbytes <= STEP_BYTES:
            _pin(context, mapping, retry_s=0)
            return _states[mapping].obstacle
        _states[mapping] = _UNDER_WAY
        try:
            DaemonThread(lambda: _pin(context, mapping, _RETRY_S), "kvferry-pin").start()
        except RuntimeError:  # no thread could start, so the next call tries again
            del _states[mapping]
        return _UNDER_WAY.obstacle


def pinned_edges(mapping: Mapping) -> Ints:
    """Where one pinned range ends and the next begins."""
    return np.arange(mapping.address, mapping.address + mapping.nbytes, STEP_BYTES)


def _pin(context: Context, mapping: Mapping, retry_s: float) -> None:
    pinned: list[int] = []

    def unpin() -> None:
        while pinned:
            context.free("cuMemHostUnregister", pinned.pop())

    flags = driver.MEMHOSTREGISTER_PORTABLE | driver.MEMHOSTREGISTER_DEVICEMAP
    try:
        for start in pinned_edges(mapping).tolist():
            nbytes = min(STEP_BYTES, mapping.address + mapping.nbytes - start)
            with context.current():
                driver.call("cuMemHostRegister_v2", start, nbytes, flags)
            pinned.append(start)
    except DeviceError as error:
        unpin()
        _states[mapping] = _State(f"it cannot be pinned: {error}", time.monotonic() + retry_s)
    else:
        mapping.before_unmapping.append(unpin)
        _states[mapping] = _State("")

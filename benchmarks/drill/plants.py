"""Defects planted in one client, to show that the drill's checks can fail."""

import mmap
import socket
import threading

from benchmarks.drill.contents import value_of
from benchmarks.drill.footprint import MEMORY_ALLOWANCE_BYTES
from kvferry.memory.arena import Arena
from kvferry.settings import MIB
from kvferry.store.client import Store


def plant(plan, lanes):
    """Each takes effect in one lane, once the baseline has been taken."""
    for name, lane in zip(plan.options.plant, lanes, strict=False):
        _before_first_faulty_round(lane, {"byte": _flip, "hang": _hang, "leak": _leak}[name])


def _before_first_faulty_round(lane, defect):
    def operate(*arguments):
        if lane.read_phase().name == "faults":
            del lane.operate
            defect(lane)
        type(lane).operate(lane, *arguments)

    lane.operate = operate


def _flip(_):
    """The next value that a get returns has one wrong bit."""
    get = Store.get

    def get_flipped(store, keys, into=None, **options):
        hits = get(store, keys, into, **options)
        if threading.current_thread() is threading.main_thread():
            return hits  # an interrupt could discard the flipped value
        if rows := [row for row, hit in zip(into or [], hits, strict=False) if hit and len(row)]:
            Store.get = get
            rows[-1][-1] ^= 1
        return hits

    Store.get = get_flipped


def _hang(_):
    threading.Event().wait()


def _leak(lane):
    memory = mmap.mmap(-1, MEMORY_ALLOWANCE_BYTES + 32 * MIB, mmap.MAP_PRIVATE)
    memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)
    held = memory, socket.socketpair(), Arena(1)
    threading.Thread(target=_hang, args=(held,), daemon=True).start()
    lane.plan.path("store-steady.disk/forgotten").write_bytes(value_of("forgotten"))

import contextlib
import threading
import time

import numpy as np
import pytest

from kvferry.kv.spans import join
from kvferry.memory import precedence
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.memory.precedence import hand_offs, in_background
from kvferry.settings import MIB


def copied(nbytes=MIB):
    source, target = np.ones(nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    spans = (join(np.array([each.ctypes.data]), np.array([nbytes])) for each in (source, target))
    copy(*spans, Control())
    return target.all()


@contextlib.contextmanager
def handing_off():
    time.sleep(0.01)  # a lull, so that a new period begins
    hand_offs.begin()
    try:
        yield
    finally:
        hand_offs.end()


@pytest.mark.parametrize("work", [copied, lambda: precedence.give_way() is None])
def test_background_work_waits_but_is_never_starved(work):
    began = time.monotonic()
    with handing_off(), in_background():
        assert work()
    assert time.monotonic() - began >= precedence._PAUSE_NS / 1e9


def test_only_long_copies_in_the_background_have_a_gate():
    def gate(nbytes):
        spans, control = join(np.array([memory.ctypes.data]), np.array([nbytes])), Control()
        copy(spans, spans, control)
        return control.words[-1]

    memory, elsewhere = np.zeros(MIB, np.uint8), []
    with in_background():
        assert gate(MIB)
        assert not gate(4096)
        (thread := threading.Thread(target=lambda: elsewhere.append(gate(MIB)))).start()
        thread.join()
    assert elsewhere == [gate(MIB)] == [0]

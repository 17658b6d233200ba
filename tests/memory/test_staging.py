"""The staging pipeline on CPU tensors."""

import threading

import numpy as np
import pytest
import torch

from kvferry.kv.spans import total_bytes
from kvferry.memory import staging
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.memory.rows import as_rows
from kvferry.memory.sites import Located
from tests.support.agents import random_bytes
from tests.support.interrupts import (
    fail_once,
    fail_thread_starts,
    sweep_interrupts,
)

HALF = 1000


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(staging, "HALF_BYTES", HALF)
    monkeypatch.setattr(staging, "BUFFERS", 2)
    return staging.Pool()


def located(tensor):
    return Located(as_rows(tensor, len(tensor)).spans)


@pytest.mark.parametrize("rows", [0, 1, 8, 3001])
def test_a_stream_far_larger_than_the_pool_goes_out_and_in(pool, rows):
    source = torch.from_numpy(random_bytes((rows, 250)))[:, :125]
    wire, target = np.zeros(rows * 125, np.uint8), torch.zeros(125, rows, dtype=torch.uint8).T

    def on_wire(half, offset):
        return np.array([[wire.ctypes.data + offset, total_bytes(half)]])

    with pool.borrow(pytest.fail) as stage:
        control = Control()
        stage.send(
            located(source), lambda half, at: copy(half, on_wire(half, at), Control()), control
        )
        assert wire.tobytes() == source.numpy().tobytes()
        stage.receive(
            located(target), lambda half, at: copy(on_wire(half, at), half, Control()), control
        )
    assert torch.equal(source, target)


@pytest.mark.parametrize("way", ["send", "receive"])
def test_a_copy_overlaps_the_link(pool, monkeypatch, way):
    """Each of the two waits for the other to be at work."""
    meeting, copies, carries = threading.Barrier(2, timeout=10), [], []
    waiting_copy, waiting_carry = (2, 1) if way == "send" else (1, 2)

    def step(steps, waits_at):
        steps.append(None)
        if len(steps) == waits_at:
            meeting.wait()

    monkeypatch.setattr(staging, "copy", lambda *_: step(copies, waiting_copy))
    with pool.borrow(pytest.fail) as stage:
        memory = located(torch.zeros(3, HALF, dtype=torch.uint8))
        getattr(stage, way)(memory, lambda *_: step(carries, waiting_carry), Control())
    assert (len(copies), len(carries)) == (3, 3)


def test_with_no_buffer_free_a_transfer_waits_its_turn_or_gives_up(pool):
    def give_up():
        raise TimeoutError

    with pool.borrow(give_up):
        second = pool.borrow(give_up)
        second.__enter__()
        with pytest.raises(TimeoutError), pool.borrow(give_up):
            pass
        with pool.borrow(lambda: second.__exit__(None, None, None)) as stage:
            assert stage


def test_a_failed_allocation_is_repeated_by_the_next_borrower(pool, monkeypatch):
    fail_once(monkeypatch, staging.Arena, "populate", MemoryError())
    with pytest.raises(MemoryError), pool.borrow(pytest.fail):
        pass
    with pool.borrow(pytest.fail) as stage:
        assert stage


def receive_ones(stage, target):
    ones = np.ones((1, HALF), np.uint8)
    spans = located(ones).spans
    stage.receive(located(target), lambda half, _: copy(spans, half, Control()), Control())


def test_copies_run_on_the_callers_thread_if_no_thread_can_start(pool):
    target = np.zeros((3, HALF), np.uint8)
    with fail_thread_starts(), pool.borrow(pytest.fail) as stage:
        receive_ones(stage, target)
    assert target.all()


@pytest.mark.slow
def test_no_copy_outlives_an_interrupted_receive(pool):
    targets = []
    with pool.borrow(pytest.fail) as stage:

        def make_receive():
            targets.append(np.zeros((3, HALF), np.uint8))
            return lambda: receive_ones(stage, targets[-1])

        for _ in sweep_interrupts(make_receive):
            targets[-1][:] = 7
    assert (np.array(targets[1:]) == 7).all()

"""A bounded pool of buffers between memory and a link that cannot reach it.

A stream of any size passes through a buffer's two halves: one is copied while the link has the
other.
"""

import contextlib
import functools
import os
import queue
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from kvferry.errors import DeviceError
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory.arena import Arena
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.memory.sites import Located, Site
from kvferry.native.interrupts import DaemonThread, Mutex, call_with_cleanup, run_to_completion
from kvferry.native.tasks import TaskGroup
from kvferry.settings import MIB

HALF_BYTES = 4 * MIB
BUFFERS = 8

_PAUSE_S = 0.02

# Moves the bytes of a half, which belong at this offset of the stream.
Carry = Callable[[Spans, int], object]


class Copying(Protocol):
    def result(self) -> object: ...


Copier = Callable[[Spans, Spans], Copying]
Pipeline = Callable[[Copier], None]


class Stage:
    def __init__(self, arena: Arena, address: int) -> None:
        self._arena, self._address = arena, address

    def send(self, source: Located, carry: Carry, control: Control) -> None:
        def pipeline(start_copy: Copier) -> None:
            previous = None
            for piece, half, offset in self._steps(source):
                current = start_copy(piece, half), half, offset
                if previous:
                    _send(carry, *previous)
                previous = current
            if previous:
                _send(carry, *previous)

        self._run_pipeline(pipeline, source.site, control)

    def receive(self, target: Located, carry: Carry, control: Control) -> None:
        def pipeline(start_copy: Copier) -> None:
            copying: list[Copying] = []
            for piece, half, offset in self._steps(target):
                if len(copying) == 2:
                    copying.pop(0).result()
                carry(half, offset)
                copying.append(start_copy(half, piece))
            for each in copying:
                each.result()

        self._run_pipeline(pipeline, target.site, control)

    def _steps(self, memory: Located) -> Iterator[tuple[Spans, Spans, int]]:
        for step, offset in enumerate(range(0, total_bytes(memory.spans), HALF_BYTES)):
            piece = memory.cut(offset, offset + HALF_BYTES).spans
            half = np.array([[self._address + step % 2 * HALF_BYTES, total_bytes(piece)]])
            yield piece, half, offset

    def _run_pipeline(self, pipeline: Pipeline, site: Site, control: Control) -> None:
        """The copies that `pipeline` starts run in the background, and have ended on return."""
        if site is None:
            _run_host_pipeline(pipeline, control)
            return
        if obstacle := site.gpu.pin([self._arena]):
            raise DeviceError(f"Staging memory is of no use to the GPU, as {obstacle}")
        site.gpu.run_on_lane(
            lambda lane: pipeline(
                functools.partial(lane.copy_with_host, edges=site.edges, control=control)
            )
        )


def _run_host_pipeline(pipeline: Pipeline, control: Control) -> None:
    """If no thread can start, each copy runs when `pipeline` waits for it."""
    jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
    group, copying = TaskGroup(jobs.put), Mutex()

    def run_jobs() -> None:
        while job := jobs.get():
            job()

    def copy_exclusively(source: Spans, target: Spans) -> None:
        with copying:  # `control` tracks one copy at a time
            copy(source, target, control)

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            DaemonThread(run_jobs, "kvferry-stage").start()
        pipeline(lambda *spans: group.start(functools.partial(copy_exclusively, *spans)))

    def stop() -> None:
        jobs.put(None)
        group.close()

    call_with_cleanup(run, stop)


def _send(carry: Carry, copying: Copying, half: Spans, offset: int) -> None:
    copying.result()
    carry(half, offset)


class Pool:
    """Its memory is taken once, on first use."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # the memory would be shared

    def _reset(self) -> None:
        self._arena: Arena | None = None
        self._free: list[Stage] = []
        self._lent: dict[object, Stage] = {}  # by borrower
        self._waiting: set[object] = set()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = Mutex()

    @property
    def arena(self) -> Arena:
        with self._lock:
            if self._arena is None:
                arena = Arena(BUFFERS * 2 * HALF_BYTES)
                arena.populate(arena.nbytes)
                addresses = [arena.address + index * 2 * HALF_BYTES for index in range(BUFFERS)]
                self._free = [Stage(arena, address) for address in addresses]
                self._arena = arena  # last, so that the next call repeats a failed allocation
            return self._arena

    @contextlib.contextmanager
    def borrow(self, meanwhile: Callable[[], object]) -> Iterator[Stage]:
        """Waits its turn. `meanwhile` is called as it does, and may raise to give up."""
        _, borrower = self.arena, object()
        try:
            while (stage := self._try_acquire(borrower)) is None:
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get(timeout=_PAUSE_S)
                meanwhile()
            yield stage
            self._release(borrower)
        except BaseException:
            run_to_completion(lambda: self._release(borrower))
            raise

    def _try_acquire(self, borrower: object) -> Stage | None:
        with self._lock:
            if not self._free:
                self._waiting.add(borrower)
                return None
            stage = self._lent[borrower] = self._free[-1]
            del self._free[-1]
            self._waiting.discard(borrower)
            return stage

    def _release(self, borrower: object) -> None:
        with self._lock:
            self._waiting.discard(borrower)
            if stage := self._lent.get(borrower):
                del self._lent[borrower]
                self._free.append(stage)
            if self._waiting:
                self._wakeups.put(None)

    def borrow_for(
        self, memory: Located, meanwhile: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Stage | None]:
        """For a link that reaches host memory by itself."""
        return self.borrow(meanwhile) if memory.site else contextlib.nullcontext()


# Apart, or two processes that pull from each other could each hold what the other waits for.
sending, receiving = Pool(), Pool()

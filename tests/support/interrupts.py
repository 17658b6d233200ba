"""Raising KeyboardInterrupt wherever CPython could run a signal handler, and failing threads."""

import _thread
import contextlib
import itertools
import random
import sys
import threading
from unittest import mock

from kvferry.native.interrupts import run_to_completion

_TOOL_ID = 4
_EVENTS = sys.monitoring.events
# Nothing can guard the instructions between an interrupt and the loop that handles the next one.
_UNGUARDED_CODE = run_to_completion.__code__


class Interrupter:
    """Counts the main thread's interrupt points during `call`, and raises at chosen indices."""

    def __init__(self):
        self._main_ident = threading.get_ident()
        self._indices = None
        self.point_count = 0

    def __enter__(self):
        sys.monitoring.use_tool_id(_TOOL_ID, "interrupter")
        for event in _EVENTS.PY_START, _EVENTS.PY_RESUME, _EVENTS.C_RETURN:
            sys.monitoring.register_callback(_TOOL_ID, event, self._visit_point)
        sys.monitoring.register_callback(_TOOL_ID, _EVENTS.JUMP, self._visit_jump)
        events = _EVENTS.PY_START | _EVENTS.PY_RESUME | _EVENTS.CALL | _EVENTS.JUMP
        sys.monitoring.set_events(_TOOL_ID, events)
        return self

    def __exit__(self, *_):
        sys.monitoring.set_events(_TOOL_ID, 0)
        sys.monitoring.free_tool_id(_TOOL_ID)

    def call(self, function, indices):
        """Returns the KeyboardInterrupt that ended `function`, or None."""
        self.point_count, self._indices = 0, indices
        try:
            function()
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            self._indices = None
        return None

    def _visit_jump(self, code, source_offset, target_offset):
        if target_offset < source_offset:
            self._visit_point(code)

    def _visit_point(self, code, *_):
        if self._indices is None or threading.get_ident() != self._main_ident:
            return
        if code is _UNGUARDED_CODE and self.point_count > self._indices[0]:
            return
        self.point_count += 1
        if self.point_count - 1 in self._indices:
            raise KeyboardInterrupt


def sweep_interrupts(make_call, step=1):
    """Interrupts a new `make_call()` at every `step`th point, and yields after each attempt.

    Every second attempt is interrupted again during its cleanup. The exceptions stay alive, so
    that no cleanup can rely on the garbage collector.
    """
    generator, interrupts = random.Random(0), []
    make_call()()  # loads the kernels and the modules
    # An interrupt inside a weak reference's callback is unraisable, and Python drops it.
    with mock.patch.object(sys, "unraisablehook", id), Interrupter() as interrupter:
        for attempt in itertools.count():
            first_index = attempt // 2 * step + generator.randrange(step)
            second_indices = [first_index + generator.randint(1, 40)] * (attempt % 2)
            interrupts.append(interrupter.call(make_call(), [first_index, *second_indices]))
            yield
            if interrupter.point_count <= first_index:
                break
    assert any(interrupts)


@contextlib.contextmanager
def fail_thread_starts(after_count=0):
    """While it is active, the calling thread can start only `after_count` threads."""
    ident, attempts = threading.get_ident(), itertools.count()

    def limit_starts(start):
        def start_or_fail(*arguments):
            if threading.get_ident() == ident and next(attempts) >= after_count:
                raise RuntimeError("can't start new thread")
            return start(*arguments)

        return start_or_fail

    with (
        mock.patch.object(threading.Thread, "start", limit_starts(threading.Thread.start)),
        mock.patch.object(_thread, "start_new_thread", limit_starts(_thread.start_new_thread)),
    ):
        yield


def fail_once(monkeypatch, owner, name, error):
    """Makes the next call of `owner.name` raise `error`. Returns an event that is then set."""
    original, errors, has_failed = getattr(owner, name), [error], threading.Event()

    def call_or_fail(*arguments, **keywords):
        try:
            pending_error = errors.pop()
        except IndexError:
            return original(*arguments, **keywords)
        has_failed.set()
        raise pending_error

    monkeypatch.setattr(owner, name, call_or_fail)
    return has_failed

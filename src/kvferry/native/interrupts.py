"""Locks, cleanup and threads that stay consistent when a signal handler raises.

CPython runs signal handlers on the main thread at three kinds of point: when a Python function
starts or resumes, when a call to C returns, and when a loop repeats. An *interrupt* is an exception
that a handler raises there, such as KeyboardInterrupt. It can leave the locks inside
`threading.Condition`, `threading.Event`, `Thread.start` and `concurrent.futures.Future` held for
ever, and on Python 3.14 also the lock of a plain `with` statement. Code that runs on a caller's
thread therefore uses this module.
"""

import _thread
import threading
from collections.abc import Callable


class Mutex(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock whose `with` statement releases it after an interrupt at any point.

    `__exit__` must remain the inherited C method, before which no signal handler runs.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105 - contextlib.suppress could itself be interrupted
                self.release()
            except RuntimeError:  # the interrupt came before the lock was acquired
                pass
            raise


class Latch:
    """A flag that is set once, and that any number of threads can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._blocker = threading.Lock()
        self._blocker.acquire()

    def set(self) -> None:
        self.is_set = True
        try:  # noqa: SIM105 - contextlib.suppress could itself be interrupted
            self._blocker.release()
        except RuntimeError:  # it was set already
            pass

    def wait(self, timeout_s: float | None = None) -> bool:
        """Returns whether the flag was set within `timeout_s`."""
        if self.is_set:
            return True
        limit_s = -1 if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX / 2)
        try:
            self._blocker.acquire(timeout=limit_s)
        finally:
            if self.is_set:
                try:  # noqa: SIM105 - contextlib.suppress could itself be interrupted
                    self._blocker.release()  # wakes the next waiter
                except RuntimeError:  # another thread has released it
                    pass
        return self.is_set


def run_to_completion(cleanup: Callable[[], object]) -> None:
    """Calls the idempotent `cleanup` again after each interrupt, then raises the last interrupt."""
    interrupt = None
    while True:
        try:
            cleanup()
            break
        except Exception:
            raise
        except BaseException as error:  # noqa: BLE001 - raised below
            interrupt = error
    if interrupt is not None:
        raise interrupt


def call_with_cleanup[T](function: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like `try` and `finally`, but `cleanup` completes even if it is interrupted.

    `cleanup` must be idempotent, and valid however little of `function` has run.
    """
    try:
        try:
            return function()
        finally:
            cleanup()
    except BaseException:
        run_to_completion(cleanup)
        raise


class DaemonThread:
    """A daemon thread that an interrupted `start` has either started or not, with no lock held."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        self._target: Callable[[], object] | None = target
        self._name = name
        self._thread: threading.Thread | None = None
        self._running_ident: int | None = None
        self._finished = Latch()

    def start(self) -> None:
        """Raises RuntimeError if the system has no thread to spare."""
        if threading.get_ident() == threading.main_thread().ident:
            _thread.start_new_thread(self._start_or_run, ())
        else:
            self._start_thread()

    def join(self, timeout_s: float | None = None) -> None:
        """Waits for a started thread to exit. Returns at once when that thread calls it."""
        if self._running_ident == threading.get_ident():
            return
        if self._finished.wait(timeout_s) and self._thread:
            self._thread.join()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def _start_or_run(self) -> None:
        """Runs on an unnamed helper thread, where no signal handler can interrupt it."""
        try:
            self._start_thread()
        except RuntimeError:
            self._thread = None
        if self._thread is None:
            self._run()

    def _run(self) -> None:
        target, self._target = self._target, None
        self._running_ident = threading.get_ident()
        try:
            if target:
                target()
        finally:
            self._running_ident = None
            self._finished.set()

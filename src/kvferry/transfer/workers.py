"""A few threads that run queued jobs in order, and exit when they have been idle."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable

from kvferry.native.interrupts import DaemonThread, Mutex
from kvferry.telemetry.notices import Notices

Job = Callable[[], None]

logger = logging.getLogger(__name__)


class Workers:
    """Thread-safe. A job that raises is logged, and its thread continues with the next job."""

    def __init__(self, limit: int, idle_s: float = 1.0) -> None:
        self._limit, self._idle_s = limit, idle_s
        self._jobs: OrderedDict[Job, None] = OrderedDict()
        self._threads: set[DaemonThread] = set()
        self._running = 0
        self._lock = Mutex()
        self._submitted = threading.Condition(self._lock)
        self._closed = False
        self._notices = Notices(logger)

    def submit(self, job: Job) -> None:
        """Queues `job`.

        Raises RuntimeError, and queues nothing, if the pool has no thread and none can start.
        """
        with self._lock:
            if len(self._threads) < min(self._limit, self._running + len(self._jobs) + 1):
                try:
                    self._add_thread()
                except RuntimeError:
                    if not self._threads:
                        raise
            self._submitted.notify()  # first, so that an interrupt cannot strand a queued job
            self._jobs[job] = None

    def withdraw(self, job: Job) -> bool:
        """True if no worker had started `job`. None will now."""
        with self._lock:
            return self._jobs.pop(job, True) is None

    def _add_thread(self) -> None:
        thread: DaemonThread = DaemonThread(lambda: self._work(thread), "kvferry-pull")
        thread.start()
        self._threads.add(thread)

    def _work(self, thread: DaemonThread) -> None:
        while job := self._next_job(thread):
            try:
                job()
            except BaseException as error:  # noqa: BLE001 - later jobs need this thread
                self._notices.crash("A background job", error)
            del job  # it holds memory that its owner may want to free
            with self._lock:
                self._running -= 1

    def _next_job(self, thread: DaemonThread) -> Job | None:
        with self._lock:
            if thread not in self._threads:  # the `submit` that started it was interrupted
                return None
            while not self._jobs and not self._closed and self._submitted.wait(self._idle_s):
                pass
            if not self._jobs:
                self._threads.discard(thread)
                return None
            self._running += 1
            return self._jobs.popitem(last=False)[0]

    def close(self) -> None:
        """Returns when the queued jobs have run."""
        with self._lock:
            self._closed = True
            self._submitted.notify_all()
            threads = self._threads.copy()
        for thread in threads:
            thread.join()

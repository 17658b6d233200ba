"""Passing on an engine's records: to the log, and to the store for its metrics."""

import atexit
import contextlib
import json
import logging
import os
import weakref

import msgspec

from kvferry.errors import KVFerryError
from kvferry.native.interrupts import DaemonThread, Latch, Mutex
from kvferry.store.client import Store
from kvferry.store.messages import Tally
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import RequestRecord

_GATHERING_S = 0.2

logger = logging.getLogger("kvferry.requests")

_reporters: "weakref.WeakSet[Reporter]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """So that a short script's last requests are counted too."""
    for reporter in list(_reporters):
        reporter.close()


class Reporter:
    """Thread-safe, and no request waits for it. What the store missed goes with the next one."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._notices = Notices(logger)
        _reporters.add(self)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid, self._lock, self._closing = os.getpid(), Mutex(), Latch()
        self._gathered = RequestRecord()
        self._unanswered: Tally | None = None
        self._sender: DaemonThread | None = None

    def add(self, record: RequestRecord, request_id: str | None = None) -> None:
        if logger.isEnabledFor(logging.DEBUG):
            fields = {"id": request_id, "prompt_tokens": record.prompt_tokens}
            logger.debug("%s", json.dumps(fields | msgspec.to_builtins(record)))
        if self._store is None:
            return
        if self._pid != os.getpid():
            self._start_afresh()
        with self._lock:
            self._gathered.add(record)
            if self._sender is None:
                self._start_sender()

    def _start_sender(self) -> None:
        sender: DaemonThread = DaemonThread(lambda: self._run(sender), "kvferry-report")
        with contextlib.suppress(RuntimeError):  # no thread could start; the next record retries
            sender.start()
            self._sender = sender

    def close(self) -> None:
        """Waits for what has been gathered to be sent, but not for a frozen store."""
        if self._pid == os.getpid() and not self._closing.is_set:
            self._closing.set()
            if sender := self._sender:
                sender.join(1)

    def _run(self, sender: DaemonThread) -> None:
        with self._lock:
            if self._sender is not sender:  # the `add` that started it was interrupted
                return
        while True:
            self._closing.wait(_GATHERING_S)
            has_sent = self._send() and self._send(self._take())
            with self._lock:
                if not (has_sent and self._gathered.requests):
                    self._sender = None
                    return

    def _take(self) -> Tally:
        with self._lock:
            total, self._gathered = self._gathered, RequestRecord()
        return Tally(os.urandom(16), total)

    def _send(self, tally: Tally | None = None) -> bool:
        self._unanswered = tally or self._unanswered
        try:
            if self._store and self._unanswered:
                self._store.report(self._unanswered)
        except (KVFerryError, RuntimeError):  # lookups log why; at exit, no thread can start
            return False
        except Exception as error:  # noqa: BLE001 - the next record retries
            self._notices.crash("Reporting requests to the store", error)
            return False
        self._unanswered = None
        return True

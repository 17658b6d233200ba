"""Where an engine step's time goes, recorded per process. docs/step-statistics.md is the manual."""

import contextlib
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import msgspec

from kvferry.errors import LimitError, SettingsError
from kvferry.telemetry.step_counters import MAX_MS, Histogram, StepFile

VARIABLE = "KVFERRY_STEP_STATS_DIR"
UNFINISHED_SUFFIX = ".writing"
WRITE_EVERY_S = 2.0
MAX_COUNTERS = 256
_BATCH_SAMPLES = 512
_UNTIMED = contextlib.nullcontext()


logger = logging.getLogger(__name__)


class StepStats:
    """Named counters of milliseconds. Off unless KVFERRY_STEP_STATS_DIR is set when it is made.

    Thread-safe. All that have one role in a process share its counters and its file.
    """

    def __init__(self, role: str = "process") -> None:
        if not re.fullmatch(r"\w[\w.-]{0,63}", role, re.ASCII):
            raise SettingsError(
                f"The role {role!r} cannot name a file. Use up to 64 letters, digits, dots, "
                "dashes and underscores, starting with a letter or a digit."
            )
        self.role = role
        self._sheet = None
        if folder := os.environ.get(VARIABLE, "").strip():
            place = Path(os.path.expanduser(folder)).absolute(), role  # noqa: PTH111 - never raises
            self._sheet = _sheets.setdefault(place, _Sheet(*place))

    @property
    def enabled(self) -> bool:
        return self._sheet is not None

    def add(self, name: str, ms: float) -> None:
        if sheet := self._sheet:
            if not 0 <= ms <= MAX_MS:
                raise LimitError(f"{name!r} was given {ms} ms. Give a duration of 0 or more.")
            sheet.add(name, float(ms))

    def timed(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Times a block, whether or not it raises."""
        return _Timer(self._sheet, name) if self._sheet else _UNTIMED

    def wrap[F: Callable[..., Any]](self, name: str, function: F) -> F:
        """Times each call. When off, or if `name` times it already, it is returned as it is."""
        if not self._sheet or getattr(function, "_kvferry_counter", None) == name:
            return function
        add, now = self._sheet.add, time.perf_counter

        @functools.wraps(function)
        def timed_call(*args: Any, **kwargs: Any) -> Any:
            began = now()
            try:
                return function(*args, **kwargs)
            finally:
                add(name, (now() - began) * 1e3)

        vars(timed_call)["_kvferry_counter"] = name
        return cast(F, timed_call)

    def instrument_engine_core(self, core: Any) -> None:
        """Times a vLLM engine core's steps, and its scheduler's part in them."""
        for owner, method, name in (
            (core.scheduler, "schedule", "sched.schedule_ms"),
            (core.scheduler, "update_from_output", "sched.update_from_output_ms"),
            (core, "step_fn", "core.step_ms"),
        ):
            plain = getattr(owner, method)
            if (timed := self.wrap(name, plain)) is not plain:
                setattr(owner, method, timed)

    def flush(self) -> None:
        """Writes this process's file now. A failure is logged once, and never raised."""
        if self._sheet:
            self._sheet.write()


def timed_stage[F: Callable[..., Any]](stage: str) -> Callable[[F], F]:
    """A decorator for kvferry's own work, which it counts as `kvferry.<stage>_ms`."""
    return lambda function: StepStats("kvferry").wrap(f"kvferry.{stage}_ms", function)


class _Sheet:
    """One role's counters in this process. A sample is only appended, and sorted in later."""

    def __init__(self, folder: Path, role: str) -> None:
        self._folder, self._role = folder, role
        self.reset()

    def reset(self) -> None:
        self._pending: dict[str, list[float]] = {}
        self._histograms: dict[str, Histogram] = {}
        # Reentrant, since a signal handler may add or flush.
        self._counting, self._writing = threading.RLock(), threading.RLock()
        self._has_news = self._has_warned = False

    def add(self, name: str, ms: float) -> None:
        pending = self._pending.get(name)
        if pending is None:
            pending = self._open(name)
        pending.append(ms)
        if len(pending) >= _BATCH_SAMPLES:
            self._fold(name)

    def write(self) -> None:
        with self._writing:
            for name in list(self._pending):
                self._fold(name)
            with self._counting:
                if not self._has_news:
                    return
                self._has_news = False
                counters = {name: each.summary() for name, each in self._histograms.items()}
            path = self._folder / f"{self._role}_{os.getpid()}.json"
            unfinished = path.with_name(f".{path.name}{UNFINISHED_SUFFIX}")
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(msgspec.json.encode(StepFile(self._role, counters)))
                unfinished.replace(path)
            except OSError as error:
                if not self._has_warned:
                    logger.warning(
                        "Cannot write step statistics: %s. Set %s to a writable folder.",
                        *(error, VARIABLE),
                    )
                self._has_news = self._has_warned = True

    def _open(self, name: str) -> list[float]:
        with self._counting:
            if name not in self._pending:
                if len(self._pending) >= MAX_COUNTERS:
                    raise LimitError(
                        f"The role {self._role} has {MAX_COUNTERS} counters, which is the most. "
                        "Keep request ids and the like out of their names."
                    )
                if not self._pending:
                    self._start_writing()
                self._histograms[name], self._pending[name] = Histogram(), []
            return self._pending[name]

    def _fold(self, name: str) -> None:
        with self._counting:
            pending = self._pending[name]
            if batch := pending[:]:
                del pending[: len(batch)]  # other threads append without the lock
                self._histograms[name].extend(batch)
                self._has_news = True

    def _start_writing(self) -> None:
        from multiprocessing.util import Finalize

        # Unlike atexit, this also runs in multiprocessing's forks, which leave by os._exit.
        Finalize(None, self.write, exitpriority=-100)
        with contextlib.suppress(RuntimeError):  # no thread can start, as during exit
            threading.Thread(target=self._keep_writing, name="kvferry-steps", daemon=True).start()

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_EVERY_S)
            self.write()


class _Timer:
    __slots__ = ("_began", "_name", "_sheet")

    def __init__(self, sheet: _Sheet, name: str) -> None:
        self._sheet, self._name = sheet, name

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._sheet.add(self._name, (time.perf_counter() - self._began) * 1e3)


def _forget_parents_samples() -> None:
    for sheet in _sheets.values():
        sheet.reset()


_sheets: dict[tuple[Path, str], _Sheet] = {}
os.register_at_fork(after_in_child=_forget_parents_samples)

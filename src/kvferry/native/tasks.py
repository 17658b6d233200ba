"""The concurrent parts of one call, none of which outlives that call."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import cast

from kvferry.native.interrupts import Mutex, call_with_cleanup

# Runs a function on another thread, or raises RuntimeError if no thread can start.
Submit = Callable[[Callable[[], None]], object]

_current_group: "contextvars.ContextVar[TaskGroup | None]" = contextvars.ContextVar(
    "current_group", default=None
)


class Task[T]:
    """A function that runs at most once, on the first thread that calls `run`."""

    def __init__(self, function: Callable[[], T], group: "TaskGroup") -> None:
        self._function: Callable[[], T] | None = function
        self._context = contextvars.copy_context()
        self._context.run(_current_group.set, group)
        self._running = Mutex()
        self._result: T | None = None
        self._error: BaseException | None = None

    def run(self) -> None:
        """Returns once the function has ended, on any thread. Raises only interrupts."""
        with self._running:
            function, self._function = self._function, None
            if function is None:
                return
            try:
                self._result = self._context.run(function)
            except BaseException as error:
                self._error = error
                if not isinstance(error, Exception):
                    raise

    def result(self) -> T:
        """Runs or waits for the function, and returns its result or raises its exception."""
        self.run()
        if self._error is not None:
            raise self._error
        return cast(T, self._result)

    def close(self) -> None:
        """Waits for the function if it is running, and otherwise keeps it from starting."""
        with self._running:
            self._function = self._result = self._error = None


class TaskGroup:
    """Use it as `call_with_cleanup(function, group.close)`, on one thread."""

    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._tasks: list[Task[object]] = []
        self._cancel_callbacks: list[Callable[[], None]] = []
        self._is_closed = False

    def add[T](self, function: Callable[[], T]) -> Task[T]:
        """Returns a task that runs when its result is first needed."""
        task = Task(function, self)
        self._tasks.append(cast(Task[object], task))
        return task

    def start[T](self, function: Callable[[], T]) -> Task[T]:
        """Like `add`, but runs the task on another thread if one is available."""
        task = self.add(function)
        with contextlib.suppress(RuntimeError):
            self._submit(task.run)
        return task

    def add_cancel_callback(self, callback: Callable[[], None]) -> None:
        """Thread-safe. `callback` must be idempotent, and harmless once its task has ended."""
        self._cancel_callbacks.append(callback)
        if self._is_closed:
            callback()

    def close(self) -> None:
        """Cancels the tasks that have not ended, and returns once none is running."""
        self._is_closed = True
        for callback in self._cancel_callbacks.copy():
            callback()
        for task in self._tasks:
            task.close()
        self._tasks.clear()
        self._cancel_callbacks.clear()


def register_cancel_callback(callback: Callable[[], None]) -> None:
    """Inside a task, has `callback` called when the task's group closes. Elsewhere does nothing."""
    if group := _current_group.get():
        group.add_cancel_callback(callback)


def run_concurrently[T](submit: Submit, functions: Sequence[Callable[[], T]]) -> list[T]:
    """Runs the first function on this thread and the others through `submit`.

    Returns their results, or raises the first one's exception, once all have ended. An interrupt
    cancels them, and is raised once none is running, since they may use the caller's memory.
    """
    if len(functions) < 2:
        return [function() for function in functions]
    group = TaskGroup(submit)

    def run_all() -> list[T]:
        tasks = [group.add(functions[0]), *map(group.start, functions[1:])]
        for task in tasks:
            task.run()
        return [task.result() for task in tasks]

    return call_with_cleanup(run_all, group.close)

"""Running one job for each of several nodes, all at once."""

from collections.abc import Callable, Sequence
from functools import partial

from kvferry.native.tasks import run_concurrently
from kvferry.transfer.channel import threads_in_call
from kvferry.transfer.workers import Workers

MAX_THREADS = 32


def together[T](workers: Workers, jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Like `run_concurrently`, and each job knows how many others share the CPUs with it."""
    if len(jobs) > 1:
        jobs = [partial(_as_one_of, len(jobs), job) for job in jobs]
    return run_concurrently(workers.submit, jobs)


def _as_one_of[T](count: int, job: Callable[[], T]) -> T:
    threads_in_call.set(count)  # in the task's own context
    return job()

"""The thread pool, and the locks and tasks beneath it, under exceptions and interrupts."""

import signal
import threading
from functools import partial

import pytest

from kvferry.native.interrupts import DaemonThread, Mutex
from kvferry.native.tasks import register_cancel_callback, run_concurrently
from kvferry.transfer.workers import Workers
from tests.support.interrupts import (
    fail_once,
    fail_thread_starts,
    sweep_interrupts,
)


def assert_runs_a_job(workers):
    has_run = threading.Event()
    workers.submit(has_run.set)
    assert has_run.wait(30)


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_job_that_raises_does_not_stop_the_pool(error, caplog):
    def raise_error():
        raise error

    workers = Workers(1)
    workers.submit(raise_error)
    assert_runs_a_job(workers)
    assert error.__name__ in caplog.text


def test_a_failed_thread_start_rejects_a_job_only_if_the_pool_has_no_thread():
    workers, may_finish, results = Workers(2), threading.Event(), []
    with fail_thread_starts(), pytest.raises(RuntimeError):
        workers.submit(partial(results.append, "rejected"))
    workers.submit(may_finish.wait)
    with fail_thread_starts():
        workers.submit(partial(results.append, "queued"))
    may_finish.set()
    workers.close()
    assert results == ["queued"]


def test_a_target_runs_even_if_only_the_helper_thread_can_start(monkeypatch):
    has_failed = fail_once(monkeypatch, threading.Thread, "start", RuntimeError())
    results = []
    thread = DaemonThread(partial(results.append, 1), "test")
    thread.start()
    thread.join()
    assert (has_failed.is_set(), results) == (True, [1])


def test_an_interrupted_submit_leaves_the_pool_usable():
    pools = []

    def make_submit():
        pools.append(Workers(1))
        return partial(pools[-1].submit, lambda: None)

    for _ in sweep_interrupts(make_submit):
        assert_runs_a_job(pools[-1])
        pools[-1].close()
    pools[0].close()


@pytest.mark.timeout(method="thread")
def test_a_real_signal_never_leaves_a_mutex_held():
    def lock_repeatedly(mutex):
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        while True:
            with mutex:
                pass

    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(200):
            mutex = Mutex()
            with pytest.raises(KeyboardInterrupt):
                lock_repeatedly(mutex)
            with pytest.raises(RuntimeError):
                mutex.release()
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


def test_tasks_run_on_the_callers_thread_if_no_thread_can_start():
    with fail_thread_starts():
        idents = run_concurrently(Workers(2).submit, [threading.get_ident] * 3)
    assert idents == [threading.get_ident()] * 3


def test_an_interrupt_cancels_the_other_tasks_and_waits_for_them():
    has_started, is_cancelled, results = threading.Event(), threading.Event(), []

    def interrupt_caller():
        assert has_started.wait(30)
        raise KeyboardInterrupt

    def wait_for_cancellation():
        register_cancel_callback(is_cancelled.set)
        has_started.set()
        results.append(is_cancelled.wait(30))

    workers = Workers(1)
    with pytest.raises(KeyboardInterrupt):
        run_concurrently(
            workers.submit, [interrupt_caller, wait_for_cancellation, partial(results.append, 0)]
        )
    assert results[:1] == [True]
    result_count = len(results)
    workers.close()
    assert len(results) == result_count

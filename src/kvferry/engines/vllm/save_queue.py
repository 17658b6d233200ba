"""The life cycle of a save, from the step that computes its KV until the ranks report its end.

A save is planned when its step is scheduled, and sent to the ranks only after vLLM has accepted
that step's output. The store is shared and persistent, so unlike vLLM's own cache it could not
forget the KV of a step that failed.
"""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

from kvferry.cache.jobs import Save
from kvferry.cache.prefix import Stretch
from kvferry.engines.vllm.pool import SavedBlocks
from kvferry.engines.vllm.stats import ConnectorStats, SaveFailure
from kvferry.engines.vllm.tracking import JobBook, Tracked
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Reason

MAX_PENDING_SAVES = 1024

_FAILURES_BY_REASON: dict[Reason, SaveFailure] = {
    "store_unreachable": SaveFailure.STORE_UNREACHABLE,
    "timed_out": SaveFailure.TIMED_OUT,
    "evicted": SaveFailure.REFUSED,
    "unused": SaveFailure.BLOCKS_REUSED,
    "uncacheable": SaveFailure.UNCACHEABLE,
}
# Aborts, preemptions and a busy block pool cause these in normal operation.
_ROUTINE_FAILURES = {SaveFailure.BLOCKS_REUSED, SaveFailure.STEP_REJECTED}
_TRANSIENT_FAILURES = {SaveFailure.STORE_UNREACHABLE, SaveFailure.TIMED_OUT, SaveFailure.ERROR}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _PlannedSave:
    job: Save
    tracked: Tracked
    stop: int  # the token count that it saves, and that vLLM must have accepted first
    preemption_count: int  # of the request, when the save was planned
    # The request's progress before this save, which is restored if the save is dropped.
    previous_saved: int
    previous_considered: int
    is_retry: bool = False


class SaveQueue:
    """Every save of one engine. Only the scheduler's thread uses it."""

    def __init__(self, block_pool: Any, jobs: JobBook, stats: ConnectorStats) -> None:
        self.blocks = SavedBlocks(block_pool)
        self._jobs, self._stats = jobs, stats
        self._notices = Notices(logger)
        self._unconfirmed: dict[int, _PlannedSave] = {}  # by job id: waiting for their step
        self._sent: dict[int, _PlannedSave] = {}
        self._failed: dict[int, _PlannedSave] = {}  # waiting for their request to finish
        self._cancelled_ids: set[int] = set()  # among those sent; they must not be retried

    @property
    def active_count(self) -> int:
        """The number of saves that will end without their request having to finish."""
        return len(self._unconfirmed) + len(self._sent)

    def needs_steps(self) -> bool:
        """Return whether a further step can release blocks that saves hold.

        A failed save waits for its request, which a paused engine does not run.
        """
        return bool(self.blocks.holds_any() and (self.active_count or self.blocks.abandoned()))

    def add_save(
        self,
        tracked: Tracked,
        stretches: list[Stretch],
        blocks: list[Any],
        stop: int,
        previous_considered: int,
    ) -> None:
        """Queue a save of the request's first `stop` tokens, and watch `blocks` for reuse."""
        if self.active_count >= MAX_PENDING_SAVES:
            self._report_failure(SaveFailure.QUEUE_FULL)
            return
        job = Save(self._jobs.new_id(), stretches)
        preemption_count = tracked.request.num_preemptions
        self._unconfirmed[job.id] = _PlannedSave(
            job, tracked, stop, preemption_count, tracked.saved, previous_considered
        )
        self.blocks.watch(job.id, blocks)
        tracked.saved = stop

    def send_accepted_saves(self) -> None:
        """Send the saves whose steps vLLM has accepted. Call it after each step's output."""
        for save in list(self._unconfirmed.values()):
            request = save.tracked.request
            if save.tracked.has_nan_logits or request.num_nans_in_logits:
                self._reject_save(save, SaveFailure.NAN_LOGITS)
            elif _is_accepted(save):
                self._sent[save.job.id] = self._unconfirmed.pop(save.job.id)
                self._jobs.send(save.tracked, save.job, functools.partial(self._end_save, save))
            elif request.num_preemptions != save.preemption_count:
                self._reject_save(save, SaveFailure.STEP_REJECTED)

    def finish_request(self, tracked: Tracked) -> None:
        """Queue the request's failed save again, and drop those whose steps it did not reach."""
        if retry := self._take_failed_save(tracked):
            self._retry_save(retry)
        for save in list(self._unconfirmed.values()):
            if save.tracked is tracked and not _is_accepted(save):
                self._reject_save(save, SaveFailure.STEP_REJECTED)

    def cancel_overwritten_saves(self) -> None:
        """Cancel the saves that read a block which vLLM has reused since the last call."""
        for job_id in self.blocks.take_spoiled():
            self._cancel_save(job_id)

    def cancel_all_saves(self) -> None:
        for job_id in self.blocks.saves():
            self._cancel_save(job_id)

    def _cancel_save(self, job_id: int) -> None:
        if job_id in self._unconfirmed:
            self._reject_save(self._unconfirmed[job_id], SaveFailure.BLOCKS_REUSED)
        elif job_id in self._failed:
            self._discard_failed_save(self._failed[job_id].tracked)
        else:
            self._cancelled_ids.add(job_id)
            self._jobs.cancel(job_id)

    def _end_save(self, save: _PlannedSave, reason: Reason | None) -> None:
        """Handle the ranks' report. `reason` is None if every row is stored."""
        job_id, tracked = save.job.id, save.tracked
        del self._sent[job_id]
        was_cancelled = job_id in self._cancelled_ids
        self._cancelled_ids.discard(job_id)
        if reason is None:
            self.blocks.forget(job_id)
            self._jobs.on_stored(tracked, save.stop)
            return
        failure = _FAILURES_BY_REASON.get(reason, SaveFailure.ERROR)
        self._report_failure(failure)
        if failure is SaveFailure.REFUSED:  # a full store still takes the head of a prompt
            self._jobs.on_stored(tracked, save.stop)
        if was_cancelled or save.is_retry:
            self._discard_save(save)
        elif not tracked.request.is_finished():
            self._discard_failed_save(tracked)  # the newer save covers the same rows
            self._failed[job_id] = save
            tracked.failed_save_id = job_id
        elif failure in _TRANSIENT_FAILURES:
            self._retry_save(save)
        else:
            self._discard_save(save)

    def _retry_save(self, save: _PlannedSave) -> None:
        self._unconfirmed[save.job.id] = replace(save, is_retry=True)

    def _take_failed_save(self, tracked: Tracked) -> _PlannedSave | None:
        job_id, tracked.failed_save_id = tracked.failed_save_id, None
        return None if job_id is None else self._failed.pop(job_id)

    def _discard_failed_save(self, tracked: Tracked) -> None:
        if save := self._take_failed_save(tracked):
            self._discard_save(save)

    def _reject_save(self, save: _PlannedSave, failure: SaveFailure) -> None:
        del self._unconfirmed[save.job.id]
        self._report_failure(failure)
        self._discard_save(save)

    def _discard_save(self, save: _PlannedSave) -> None:
        """Stop watching its blocks, and let the request's next save cover its tokens."""
        self.blocks.forget(save.job.id)
        tracked = save.tracked
        tracked.saved = min(tracked.saved, save.previous_saved)
        tracked.considered = min(tracked.considered, save.previous_considered)

    def _report_failure(self, failure: SaveFailure) -> None:
        self._stats.failed_saves[failure] += 1
        level = logging.INFO if failure in _ROUTINE_FAILURES else logging.WARNING
        message = f"A save failed ({failure}). vllm:kvferry_failed_saves_total counts each one."
        self._notices.warn(message, level)


def _is_accepted(save: _PlannedSave) -> bool:
    is_same_run = save.tracked.request.num_preemptions == save.preemption_count
    return is_same_run and save.tracked.count_accepted_tokens() >= save.stop

"""One rank's side of the cache: it runs the scheduler's jobs without ever making it wait."""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

from kvferry.cache.accounts import reason_for
from kvferry.cache.handoff import offer_prefix, pull_prefix, record
from kvferry.cache.jobs import Ending, Job, Lend, Load, Save
from kvferry.cache.manifest import Manifest
from kvferry.cache.prefix import Prefix, Reuse
from kvferry.cache.sharing import SharedPrefixes
from kvferry.errors import KVFerryError, PeerError
from kvferry.kv.plan import Stream, locate, place
from kvferry.kv.shape import Shape
from kvferry.kv.spans import total_bytes
from kvferry.memory.precedence import give_way, hand_offs, in_background
from kvferry.memory.sites import Located, already_ordered, await_work, wipe, work_so_far
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Reason
from kvferry.telemetry.traffic import Copy
from kvferry.transfer.agent import Agent
from kvferry.transfer.handles import Offer, Transfer
from kvferry.transfer.region import Region
from kvferry.transfer.workers import Workers

_STORE_LOADS_AT_ONCE = 2
# The decode engine releases a hand-off when all its ranks are done.
_ANY_READERS = 1 << 30

logger = logging.getLogger(__name__)


@dataclass
class _Run:
    job: Job
    handles: list[Offer | Transfer] = field(default_factory=list)
    unfinished: int = 1  # the handles, and the call that makes them
    failure: Reason | None = None  # the first
    reuse: Reuse = field(default_factory=Reuse)
    began: float = field(default_factory=time.perf_counter)

    @property
    def is_good(self) -> bool:
        return self.failure is None


class RankCache:
    """`regions` holds this rank's parts, in the order of `shape.ranks[rank]`."""

    def __init__(
        self,
        agent: Agent,
        regions: Sequence[Region],
        shape: Shape,
        rank: int,
        shared: SharedPrefixes | None = None,
    ) -> None:
        self._agent, self._shape, self._rank = agent, shape, rank
        self.shared = shared  # while it is None, saves and loads fail as `store_unreachable`
        self.use(regions)
        self._first_source = sum(map(len, shape.ranks[:rank]))
        # Apart, and apart from hand-offs, so that no kind of work queues behind another.
        self._savers, self._loaders = Workers(1), Workers(_STORE_LOADS_AT_ONCE)
        self._waiters = Workers(1)  # for the engine's own work on a GPU
        self._site = regions[0].site if regions else None
        self._runs: dict[int, _Run] = {}
        self._ended: deque[Ending] = deque()
        self._copies: deque[Copy] = deque()
        self._lock = threading.Lock()
        self._all_ended = threading.Condition(self._lock)
        self._notices = Notices(logger)

    def use(self, regions: Sequence[Region]) -> None:
        self._regions = dict(zip(self._shape.ranks[self._rank], regions, strict=True))

    def start(self, job: Job, is_allowed: Callable[[], bool] = lambda: True) -> None:
        """On a GPU the job waits for the engine's work so far, and `is_allowed` is asked then."""
        run = self._runs[job.id] = _Run(job)
        self._guarded(
            run, functools.partial(self._defer if self._site else self._begin, is_allowed)
        )

    def _defer(self, is_allowed: Callable[[], bool], run: _Run) -> None:
        work = work_so_far(self._site)
        if isinstance(run.job, Lend):  # its ticket may be on its way already
            self._lend(run, run.job.manifest, ready_layers=0)

        def begin(run: _Run) -> None:
            await_work(work)
            self._begin(is_allowed, run)

        self._submit(self._waiters, run, begin)

    def _begin(self, is_allowed: Callable[[], bool], run: _Run) -> None:
        job = run.job
        if not (run.is_good and is_allowed()):
            self._fail(run, reason="uncacheable")
        elif isinstance(job, Lend) and not self._site:
            self._lend(run, job.manifest)
        elif isinstance(job, Lend):
            for offer in run.handles:
                cast(Offer, offer).ready()
        elif isinstance(job, Load) and job.manifest:
            self._pull(run, job.manifest)
        elif isinstance(job, Load):
            self._submit(self._loaders, run, self._load)
        else:
            self._submit(self._savers, run, self._save)

    def _submit(self, workers: Workers, run: _Run, work: Callable[[_Run], None]) -> None:
        def run_work() -> None:
            with already_ordered():
                self._guarded(run, work)

        with self._lock:  # so that the work cannot end before it is counted
            workers.submit(run_work)
            run.unfinished += 1

    def cancel(self, job_id: int) -> None:
        """From now on a save stores nothing more. Other jobs end soon."""
        if run := self._runs.get(job_id):
            self._fail(run)

    def take_ended(self) -> list[Ending]:
        """Each job that has ended since the last call."""
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def take_copies(self) -> list[Copy]:
        return [self._copies.popleft() for _ in range(len(self._copies))]

    def drain(self, job_type: type[Job] = Job) -> None:
        """Cancel every job of `job_type`, and return once none of them touches the memory."""
        job_ids = {run.job.id for run in list(self._runs.values()) if isinstance(run.job, job_type)}
        for job_id in job_ids:
            self.cancel(job_id)
        with self._all_ended:  # each job has its own timeout
            self._all_ended.wait_for(lambda: job_ids.isdisjoint(self._runs))

    def close(self) -> None:
        for job_id in list(self._runs):
            self.cancel(job_id)
        self._waiters.close()
        self._savers.close()
        self._loaders.close()

    def _guarded(self, run: _Run, work: Callable[[_Run], None]) -> None:
        try:
            work(run)
        except Exception as error:  # noqa: BLE001 - no fault here may reach the engine
            self._fail(run, error)
        self._finish_one(run)

    def _fail(self, run: _Run, error: Exception | None = None, reason: Reason = "unused") -> None:
        if not run.is_good:
            return
        run.failure = reason_for(error, "peer_unreachable") if error else reason
        if error:
            self._explain(run.job, error)
        for handle in run.handles:
            handle.cancel()

    def _explain(self, job: Job, error: Exception) -> None:
        if not isinstance(error, KVFerryError):
            self._notices.crash(f"A {type(job).__name__}", error)
        elif type(error) is PeerError and isinstance(job, Load) and _is_local_only(job.manifest):
            self._notices.warn(
                f"Going on without a hand-off. {error} If the prefill engine is on another host or "
                "in another pod, set the same KVFERRY_TOKEN on both.",
                logging.ERROR,
            )
        else:
            self._notices.warn(f"Going on without a hand-off. {error}")

    def _finish_one(self, run: _Run) -> None:
        with self._lock:
            run.unfinished -= 1
            if run.unfinished:
                return
            del self._runs[run.job.id]
            self._all_ended.notify_all()
        offers = [handle for handle in run.handles if isinstance(handle, Offer)]
        if any(offer.expired_unused for offer in offers):
            run.failure = "ticket_ended"
        if run.reuse.nbytes:
            self._note_copy(run)
        self._ended.append((run.job.id, run.failure))

    def _note_copy(self, run: _Run) -> None:
        moved, seconds = run.reuse, time.perf_counter() - run.began
        copy = Copy("hand_off", moved.link or "other", moved.nbytes, seconds, moved.fell_back)
        if moved.source == "store":
            operation: Literal["save", "load"] = "save" if isinstance(run.job, Save) else "load"
            copy = copy._replace(operation=operation, seconds=moved.seconds)
        self._copies.append(copy)
        if run.is_good and isinstance(run.job, Load):
            logger.debug(
                "Loaded %d tokens, %d bytes, from %s by %s in %.3f ms",
                max(each.stop - each.start for each in run.job.stretches),
                *(moved.nbytes, moved.source, moved.link, 1e3 * seconds),
            )

    def _follow(self, run: _Run, handle: Offer | Transfer) -> None:
        with self._lock:
            run.unfinished += 1
        run.handles.append(handle)
        handle.add_done_callback(functools.partial(self._handle_ended, run))
        if not run.is_good:
            handle.cancel()

    def _handle_ended(self, run: _Run, handle: Offer | Transfer) -> None:
        if isinstance(handle, Transfer):
            try:
                handle.wait(0)
            except Exception as error:  # noqa: BLE001 - no fault here may reach the engine
                self._fail(run, error)
            else:
                with self._lock:
                    record(run.reuse, handle)
        self._finish_one(run)

    def _prefixes(self, job: Job) -> Iterator[Prefix]:
        for stretch in job.stretches:
            for part, region in self._regions.items():
                if part.group == stretch.group:
                    yield Prefix(part, self._shape.groups[part.group], region.pages, stretch)

    def _save(self, run: _Run) -> None:
        if self.shared is None:
            self._fail(run, reason="store_unreachable")
            return
        ours = [
            prefix
            for prefix in self._prefixes(run.job)
            for replicas in [self._shape.replicas(prefix.part)]
            if replicas[run.job.id % len(replicas)] == self._rank
        ]

        def confirm() -> bool:
            """It is asked before each part, and again after its copy."""
            give_way()
            return run.is_good

        # A copy from a GPU holds a staging buffer, which the hand-off may need.
        with contextlib.nullcontext() if self._site else in_background():
            self.shared.save(ours, confirm, run.reuse)
        run.failure = run.failure or run.reuse.failure

    def _load(self, run: _Run) -> None:
        for prefix in self._prefixes(run.job):
            _clear_rest_of_block(prefix)
            stop = self.shared.load(prefix, run.reuse) if self.shared and run.is_good else None
            if stop != prefix.stretch.stop:
                run.failure = run.failure or run.reuse.failure or "store_unreachable"

    def _pull(self, run: _Run, manifest: Manifest) -> None:
        for prefix in self._prefixes(run.job):
            _clear_rest_of_block(prefix)
            region = self._regions[prefix.part]
            for number, share in manifest.shares(prefix.part, self._rank):
                ticket = manifest.ticket(number, self._agent.settings.tokens)
                transfer = pull_prefix(self._agent, region, prefix, ticket, share)
                hand_offs.begin()
                transfer.add_done_callback(lambda _: hand_offs.end())
                self._follow(run, transfer)

    def _lend(self, run: _Run, manifest: Manifest, ready_layers: int | None = None) -> None:
        numbers = {part: at for at, part in enumerate(self._regions, self._first_source)}
        for prefix in self._prefixes(run.job):
            terms = {"ttl_s": manifest.ttl_s, "readers": _ANY_READERS, "ready_layers": ready_layers}
            lease, region = manifest.lease(numbers[prefix.part]), self._regions[prefix.part]
            self._follow(run, offer_prefix(self._agent, region, prefix, lease_id=lease, **terms))


def _clear_rest_of_block(prefix: Prefix) -> None:
    """Another group's old bytes may read as NaN here, which even a masked token would spread."""
    pages, _, stop = prefix.cells()
    layout = prefix.pages.layout
    block_cells = layout.block_tokens * prefix.part.block_pages
    if rest := -stop % block_cells:
        stream = Stream(layout.shard, stop, stop + rest, layout.block_tokens)
        spans = locate(place(layout, pages), prefix.pages.bases, stream)
        wipe(Located(spans, prefix.pages.site), total_bytes(spans))


def _is_local_only(manifest: Manifest | None) -> bool:
    endpoints = manifest.endpoints if manifest else ()
    return not any(at.startswith("tcp:") for each in endpoints for at in each.addresses)

"""Where a request's prefix comes from: its hand-off if that fits, and otherwise the store."""

import logging
import time
from typing import Any

from kvferry.cache.accounts import reason_for_ticket
from kvferry.cache.claims import Claim, Claims
from kvferry.cache.findings import Finding
from kvferry.cache.jobs import Load
from kvferry.cache.lookups import Lookups
from kvferry.cache.payoff import Payoff
from kvferry.cache.prefix import Stretch
from kvferry.engines.vllm.pool import ids_up_to
from kvferry.engines.vllm.prompts import ready
from kvferry.engines.vllm.stats import ConnectorStats
from kvferry.engines.vllm.tracking import JobBook, Tracked
from kvferry.errors import KVFerryError, TicketError
from kvferry.kv.keys import Chain
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Reason, RequestRecord

logger = logging.getLogger(__name__)


class Loading:
    def __init__(
        self,
        manager: Any,
        jobs: JobBook,
        claims: Claims,
        lookups: Lookups | None,
        stats: ConnectorStats,
    ) -> None:
        self._stats = stats
        self._manager, self._jobs, self._claims, self._lookups = manager, jobs, claims, lookups
        self._notices = Notices(logger)
        self._payoff = Payoff(jobs.setup.store or "")
        self._prefills: list[tuple[Any, int, float]] = []  # a request, its tokens, and their start

    def take_ticket(self, tracked: Tracked, ticket: object) -> None:
        try:
            tracked.claim = self._claims.join(ticket)
        except KVFerryError as error:
            self._go_without(tracked, error, reason_for_ticket(error))

    def drop_ticket(self, tracked: Tracked) -> None:
        if tracked.claim:
            self._claims.leave(tracked.claim)
            tracked.claim = None

    def match(self, tracked: Tracked, local: int) -> int | None:
        """How many tokens after `local` can be loaded. None if that is not known yet."""
        tracked.local_tokens, tracked.handed_off = local, None
        if not tracked.prompt.done() and time.monotonic() > tracked.prompt_deadline:
            self._notices.warn("A request is not cached, as its adapter or media is slow to read.")
            tracked.account.fail(tracked.request.num_tokens - 1, "timed_out")
            tracked.prompt.cancel()
            tracked.prompt = ready(None)
        if not tracked.prompt.done() or (tracked.claim and tracked.claim.is_loading):
            return None
        chain = tracked.chain()
        if chain is None or tracked.reads_no_cache():
            return 0
        stop = min(chain.tokens, tracked.request.num_tokens - 1)
        if tracked.claim or self._lookups:
            tracked.account.cacheable_tokens = chain.tokens
        if tracked.claim and self._fits(tracked, tracked.claim, chain, local, stop):
            tracked.handed_off = tracked.claim.manifest
            tracked.account.finding = Finding.handed_off(tracked.handed_off.tokens)
            return tracked.handed_off.tokens - local
        self.drop_ticket(tracked)
        return self._match_in_store(tracked, chain, local, stop)

    def start(self, tracked: Tracked, tokens: int) -> None:
        """vLLM has given the request blocks for `tokens` more than its own hit."""
        chain, manifest, local = tracked.chain(), tracked.handed_off, tracked.local_tokens
        assert chain
        tables = self._manager.get_blocks(tracked.request.request_id).blocks
        stretches, stop = [], local + tokens
        for number, group in enumerate(self._jobs.setup.shape.groups):
            start = max(local, group.needed_from(stop))
            if start < stop and (manifest or group.is_stored):
                # If vLLM cut the hit between rows, a key is lacking, and the load fails.
                keys = [chain.key(stop)] if manifest else chain.keys_at(group.row_ends(start, stop))
                ids = ids_up_to(tables[number], group.block_tokens, stop)
                stretches.append(Stretch(number, start, stop, ids, keys))
        load = Load(self._jobs.new_id(), stretches, manifest)
        tracked.load_id, began = load.id, time.monotonic()
        self.drop_lookup(tracked)
        if manifest and tracked.claim:
            tracked.claim.is_loading = True
        self._jobs.send(tracked, load, lambda failure: self._end(tracked, stop, began, failure))

    def drop_lookup(self, tracked: Tracked) -> None:
        if tracked.lookup:
            tracked.account.lookup_s += tracked.lookup.seconds
            tracked.lookup = None

    def record(self, tracked: Tracked) -> RequestRecord:
        """For a request whose first step is being scheduled."""
        request, account = tracked.request, tracked.account
        reused = request.num_computed_tokens
        hit = max(reused, request.prefill_stats.num_cached_tokens)
        # Under a MultiConnector, what another connector has loaded counts as the engine's own.
        own = tracked.local_tokens if tracked.has_loaded else hit
        if self._lookups and self._payoff.is_in_doubt:
            self._prefills.append((request, request.num_prompt_tokens - reused, time.monotonic()))
        return account.record(request.num_prompt_tokens, own=own, reused=reused, hit=hit)

    def time_prefills(self) -> None:
        """To the first token. As with a load, that includes waiting for the rest of the batch."""
        running, self._prefills = self._prefills, []
        for request, tokens, began in running:
            if request.num_output_tokens:
                self._payoff.note_prefill(tokens, time.monotonic() - began)
            elif not request.is_finished():
                self._prefills.append((request, tokens, began))

    def _end(self, tracked: Tracked, stop: int, began: float, failure: Reason | None) -> None:
        tracked.load_id, tracked.has_loaded = None, not failure
        tracked.account.load_s += time.monotonic() - began
        if tracked.claim:
            if failure and failure != "unused":
                self._fail_hand_off(tracked, stop, failure)
                tracked.handed_off = None
            tracked.claim.spend()
            self.drop_ticket(tracked)
        elif failure:  # if vLLM asks again, the same answer would fail for ever
            tracked.account.fail(stop, failure)
            tracked.hit_limit = stop - 1 if tracked.hit_limit is None else 0
        else:
            self._payoff.note_load(stop - tracked.local_tokens, time.monotonic() - began)
            self._jobs.on_stored(tracked, stop)
            if not tracked.local_tokens:
                tracked.saved = stop

    def _fits(self, tracked: Tracked, claim: Claim, chain: Chain, local: int, stop: int) -> bool:
        manifest, setup = claim.manifest, self._jobs.setup
        if not claim.releases or manifest.tokens <= local:
            return False
        try:
            manifest.check_fits(setup.model, setup.shape, local)
            if manifest.tokens > stop or not manifest.is_for(chain.key(manifest.tokens)):
                raise TicketError(
                    "The ticket was made for another prompt, salt, adapter or KV dtype. "
                    "Send both engines the same request."
                )
        except KVFerryError as error:
            self._go_without(tracked, error, "incompatible")
            return False
        return True

    def _match_in_store(self, tracked: Tracked, chain: Chain, local: int, stop: int) -> int | None:
        load_limit = local + tracked.limits.max_load_tokens
        tracked.account.cacheable_tokens = min(tracked.account.cacheable_tokens, load_limit)
        stop = min(stop, load_limit)
        stop = stop if tracked.hit_limit is None else min(stop, tracked.hit_limit)
        if self._lookups is None or not self._lookups.could_hit(local, stop):
            return 0
        if tracked.lookup is None or tracked.lookup.start > local:
            self.drop_lookup(tracked)
            tracked.lookup = self._lookups.start(chain, local, stop)
        if (hit := self._lookups.result(tracked.lookup)) is None:
            return None
        tracked.account.finding, tracked.branch, request = hit, hit.branch, tracked.request
        # vLLM ends a step there, so that a recurrent state exists to be saved.
        request.shared_prefix_boundary = max(request.shared_prefix_boundary, hit.branch)
        tokens = max(0, hit.tokens - local) if hit.tokens > tracked.lookup.start else 0
        # vLLM asks again at every step for as long as the request waits for blocks.
        tracked.is_worth_loading = tracked.is_worth_loading or self._payoff.is_worth_loading(tokens)
        if tracked.is_worth_loading:
            return tokens
        tracked.account.fail(hit.tokens, "slow_link")
        tracked.hit_limit = 0
        return 0

    def _go_without(self, tracked: Tracked, error: KVFerryError, reason: Reason) -> None:
        self._notices.warn(f"Going on without a hand-off. {error}")
        self._fail_hand_off(tracked, tracked.request.num_prompt_tokens - 1, reason)

    def _fail_hand_off(self, tracked: Tracked, stop: int, reason: Reason) -> None:
        tracked.account.fail_hand_off(stop, reason)
        self._stats.transfers.record_failed_recv()

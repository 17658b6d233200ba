"""The prefill side of a hand-off: a prompt's blocks are lent from its last step until released."""

import logging
import os
import re
from typing import Any, NamedTuple

from blake3 import blake3

from kvferry.cache.jobs import Lend
from kvferry.cache.manifest import new_manifest
from kvferry.cache.prefix import Stretch
from kvferry.engines.vllm.pool import blocks_between, first_held_token, ids_up_to
from kvferry.engines.vllm.prompts import hash_again
from kvferry.engines.vllm.request_limits import select_limit_parameters
from kvferry.engines.vllm.stats import ConnectorStats
from kvferry.engines.vllm.tracking import JobBook, Tracked
from kvferry.settings import Settings
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Reason

TICKET = "kvferry_ticket"
# A decode engine fills whole blocks, which may be this much larger than ours.
_LARGEST_BLOCK_TOKENS = 256

logger = logging.getLogger(__name__)


class _Handoff(NamedTuple):
    job: Lend
    owner: Any  # the vLLM request whose blocks it offers
    preemption_count: int  # of `owner` at that time


class Lending:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        jobs: JobBook,
        settings: Settings,
        stats: ConnectorStats,
    ) -> None:
        self._stats = stats
        self._manager, self._jobs, self._settings = manager, jobs, settings
        self._groups = jobs.setup.shape.groups
        # The decode engine computes these itself, to get logits and to feed its draft model.
        self._tokens_left = max(1, vllm_config.num_prefill_lookahead_tokens)
        self._cannot_step_back = any(
            group.kind == "state" or not group.is_stored for group in self._groups
        )
        self.open_count = 0
        self._handoffs: dict[bytes, _Handoff] = {}  # by `Tracked.handoff_id`, until they end
        self._notices = Notices(logger)

    def prepare(self, tracked: Tracked) -> None:
        request = tracked.request
        tokens = request.num_prompt_tokens - self._tokens_left
        if request.max_tokens != 1:
            self._notices.warn("A prefill request is not handed off. Send it with max_tokens=1.")
        elif tokens > 0 and not tracked.reads_no_cache():
            is_ready = not self._cannot_step_back or _shorten(request, tokens)
            tracked.tokens_to_lend = tokens if is_ready else 0

    def lend(self, tracked: Tracked) -> None:
        """For the step that ends the prompt, so that the offers exist before the reply leaves."""
        chain, stop, setup = tracked.chain_to_share(), tracked.tokens_to_lend, self._jobs.setup
        if chain is None or chain.tokens < stop:
            return
        request, key = tracked.request, chain.key(stop)
        handoff_id = tracked.handoff_id = _compute_handoff_id(request, key)
        if earlier := self._handoffs.get(handoff_id):
            if earlier.owner.num_preemptions == earlier.preemption_count:
                return  # vLLM returns the ticket of only one sample, so all of them share one
            self._cancel_handoff(handoff_id)  # the step that computed its blocks may have failed
        tables = self._manager.get_blocks(request.request_id).blocks
        stretches, blocks = [], []
        for number, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            start = needed = group.needed_from(stop)
            if group.kind != "state":
                start -= start % _LARGEST_BLOCK_TOKENS
            start = first_held_token(table, group.block_tokens, start, stop)
            if start > needed:
                return
            ids = ids_up_to(table, group.block_tokens, stop)
            stretches.append(Stretch(number, start, stop, ids, [key]))
            blocks += blocks_between(table, group.block_tokens, start, stop)
        manifest = new_manifest(
            setup.shape,
            setup.endpoints,
            {stretch.group: stretch.start for stretch in stretches},
            secret=os.urandom(16),
            model=setup.model,
            key=key,
            tokens=stop,
            ttl_s=self._settings.lease_s,
        )
        self._manager.block_pool.touch(blocks)
        self.open_count += 1
        handoff = _Handoff(
            Lend(self._jobs.new_id(), stretches, manifest), request, request.num_preemptions
        )
        self._handoffs[handoff_id] = handoff

        def on_end(failure: Reason | None) -> None:
            if self._handoffs.get(handoff_id) is handoff:
                del self._handoffs[handoff_id]
            self._give_back(blocks, failure)

        self._jobs.send(tracked, handoff.job, on_end)

    def cancel(self, tracked: Tracked) -> None:
        """Withdraw the offer of a request that did not complete, unless it is another sample's."""
        handoff_id, tracked.handoff_id = tracked.handoff_id, None
        if handoff_id in self._handoffs and self._handoffs[handoff_id].owner is tracked.request:
            self._cancel_handoff(handoff_id)

    def reply(self, tracked: Tracked) -> dict[str, Any] | None:
        """What a router passes on to the decode engine."""
        if tracked.handoff_id not in self._handoffs:
            return None
        ticket = self._handoffs[tracked.handoff_id].job.manifest.write(self._settings.tokens)
        # The router replaces the client's parameters with these, so the limits must be among them.
        limits = select_limit_parameters(tracked.request.kv_transfer_params)
        return {"do_remote_prefill": True, "do_remote_decode": False, TICKET: ticket} | limits

    def _cancel_handoff(self, handoff_id: bytes) -> None:
        self._jobs.cancel(self._handoffs.pop(handoff_id).job.id)

    def _give_back(self, blocks: list[Any], failure: Reason | None) -> None:
        if failure == "ticket_ended":
            self._stats.transfers.record_kv_expired_req()
        self.open_count -= 1
        self._manager.block_pool.free_blocks(reversed(blocks))


def _compute_handoff_id(request: Any, prompt_key: bytes) -> bytes:
    """Return an id that only the samples of one request have in common.

    With `n > 1`, vLLM makes one request for each sample, named `{index}_{parent's id}`.
    """
    parent_id = re.sub(r"^\d+_", "", request.request_id)
    return blake3(prompt_key + parent_id.encode(errors="surrogatepass")).digest()


def _shorten(request: Any, tokens: int) -> bool:
    """Stops the prefill where the decode engine will go on, if the rest is plain tokens."""
    places = [feature.mm_position for feature in request.mm_features]
    if request.prompt_embeds is not None or any(at.offset + at.length > tokens for at in places):
        return False
    # A new list: in one process, the caller still has the old one.
    request.prompt_token_ids = request.prompt_token_ids[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    hash_again(request)
    return True

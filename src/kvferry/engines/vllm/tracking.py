"""What the scheduler side remembers of each request, and of each job that its ranks are doing."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvferry.cache.accounts import Account
from kvferry.cache.claims import Claim
from kvferry.cache.jobs import Ending, Job, Load
from kvferry.cache.lookups import Lookup
from kvferry.cache.manifest import Manifest
from kvferry.engines.vllm.messages import Order, Orders, Setup
from kvferry.engines.vllm.prompts import Prompt
from kvferry.engines.vllm.request_limits import RequestLimits
from kvferry.kv.keys import Chain
from kvferry.telemetry.requests import Reason

OnEnd = Callable[[Reason | None], None]  # gets the reason if the job failed


@dataclass(slots=True, eq=False)
class Tracked:
    request: Any
    prompt: "Future[Prompt | None]"
    prompt_deadline: float  # past it, the request goes on uncached
    limits: RequestLimits
    # Loading.
    claim: Claim | None = None
    lookup: Lookup | None = None
    hit_limit: int | None = None  # set by a failed load, or one that would not pay
    is_worth_loading: bool = False
    local_tokens: int = 0  # vLLM's own hit, when it last asked
    handed_off: Manifest | None = None  # if the latest answer was a hand-off
    load_id: int | None = None
    has_loaded: bool = False
    account: Account = field(default_factory=Account)
    is_recorded: bool = False
    # Saving.
    is_computing: bool = False  # so its count of computed tokens includes none still to be loaded
    resumed_at: int = 0  # the tokens that it had from caches when it last began to compute
    has_nan_logits: bool = False  # in any step so far
    failed_save_id: int | None = None  # of a save to try again when the request finishes
    is_loaded_by_sibling: bool = False  # it arrived for a hand-off by another connector
    due: float = 0  # there is nothing to do until this many tokens are computed
    saved: int = 0
    tried: int = 0  # where the latest save ended, or would have
    considered: int = 0  # for snapshots of windows
    branch: int = 0
    states: dict[tuple[int, int], Any] = field(default_factory=dict)  # blocks, by group and token
    # Lending.
    tokens_to_lend: int = 0
    handoff_id: bytes | None = None  # set once its prompt is offered; its samples have the same

    def count_accepted_tokens(self) -> int:
        """Return how many leading tokens have KV from steps whose output vLLM has accepted.

        It is 0 until the request's own first step is accepted: vLLM's prefix cache can give it
        blocks that another request is still computing in that step.
        """
        token_count = self.request.num_computed_tokens - self.request.num_in_flight_tokens
        return int(token_count) if token_count > self.resumed_at else 0

    def reads_no_cache(self) -> bool:
        """As one that wants the prompt's log-probabilities."""
        if hasattr(self.request, "prefix_cache_hit_limit"):
            return self.request.prefix_cache_hit_limit is not None
        return bool(self.request.skip_reading_prefix_cache)

    def chain(self) -> Chain | None:
        """With the tokens generated so far. None if it is not ready, or cannot be made."""
        prompt = self.prompt.result() if self.prompt.done() else None
        if prompt and prompt.chain.length < self.request.num_tokens:
            prompt.chain.append(self.request.all_token_ids[prompt.chain.length :])
        return prompt.chain if prompt else None

    def chain_to_share(self) -> Chain | None:
        """None also if vLLM's own caches may have given this request another's media."""
        prompt = self.prompt.result() if self.prompt.done() else None
        return self.chain() if prompt and all(name.digest for name in prompt.media_names) else None


@dataclass
class _Pending:
    on_end: OnEnd
    ranks_left: int
    failure: Reason | None = None


class JobBook:
    """A job ends when every rank has reported, and is good only if it was on all of them."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.new_id = itertools.count().__next__
        self._pending: dict[int, _Pending] = {}
        self._orders = Orders()
        self._unsent_setup = msgspec.msgpack.encode(setup)
        # Told when the store has taken or given a request's tokens up to some position.
        self.on_stored: Callable[[Tracked, int], None] = lambda *_: None

    def send(self, tracked: Tracked, job: Job, on_end: OnEnd) -> None:
        prompt = tracked.prompt.result()
        adapter = prompt.adapter if prompt else None
        self._pending[job.id] = _Pending(on_end, len(self.setup.endpoints))
        self._orders.started.append(Order(job, tracked.request.request_id, adapter))

    def cancel(self, job_id: int) -> None:
        unsent = [order for order in self._orders.started if order.job.id == job_id]
        if unsent and not isinstance(unsent[0].job, Load):  # vLLM waits for a load's report
            self._orders.started.remove(unsent[0])
            self._pending.pop(job_id).on_end("unused")
        elif job_id in self._pending:
            self._orders.cancelled.append(job_id)

    def has_unsent(self) -> bool:
        return bool(self._orders.started or self._orders.cancelled)

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        if orders.started:
            orders.setup, self._unsent_setup = self._unsent_setup, b""
        return orders

    def hear(self, ended: list[Ending]) -> None:
        for job_id, failure in ended:
            pending = self._pending[job_id]
            pending.ranks_left -= 1
            pending.failure = pending.failure or failure
            if not pending.ranks_left:
                self._pending.pop(job_id).on_end(pending.failure)

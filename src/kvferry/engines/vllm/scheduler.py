"""The connector in the scheduler: it follows each request, and decides for all ranks."""

import contextlib
import logging
import math
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from blake3 import blake3
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from kvferry.cache.claims import Claims
from kvferry.cache.findings import count_tokens
from kvferry.cache.lookups import Lookups
from kvferry.cache.reporting import Reporter
from kvferry.cache.sharing import SharedPrefixes
from kvferry.cache.tilings import TilingList
from kvferry.cluster.connect import open_store
from kvferry.engines.vllm import sibling_handoffs
from kvferry.engines.vllm.events import KVEvents
from kvferry.engines.vllm.layouts import describe_engine
from kvferry.engines.vllm.lending import TICKET, Lending
from kvferry.engines.vllm.loading import Loading
from kvferry.engines.vllm.messages import STOP_SAVES_METHOD, Orders, Results, Setup, Welcome
from kvferry.engines.vllm.modules import is_called_from, list_callers
from kvferry.engines.vllm.prefix_reuse import find_reason_against_reuse
from kvferry.engines.vllm.prompts import Prompts, has_shifted_positions, isolate, ready
from kvferry.engines.vllm.request_limits import parse_request_limits
from kvferry.engines.vllm.save_queue import SaveQueue
from kvferry.engines.vllm.saving import Saving
from kvferry.engines.vllm.stats import ConnectorStats
from kvferry.engines.vllm.tracking import JobBook, Tracked
from kvferry.errors import KVFerryError
from kvferry.kv.keys import Identity
from kvferry.kv.resuming import hit_step
from kvferry.kv.shape import Shape
from kvferry.settings import CONNECTION_SETTINGS, Settings
from kvferry.store.client import Store
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Outcome
from kvferry.transfer.agent import Agent
from kvferry.transfer.listener import private_address

_COMPLETE = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED

logger = logging.getLogger(__name__)


class SchedulerSide:
    """vLLM calls `bind` and then `open` before the first request."""

    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        settings: Settings,
        handoff_sibling: str | None,
    ) -> None:
        """`handoff_sibling` names another connector of the engine, which does all hand-offs."""
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._settings, self._handoff_sibling = settings, handoff_sibling
        self._is_consumer_only = vllm_config.kv_transfer_config.kv_role == "kv_consumer"
        self._is_store_private = False
        self._tracked: dict[str, Tracked] = {}
        self._is_on, self._is_open = True, False
        self._owned = contextlib.ExitStack()
        self._notices = Notices(logger)
        self._stats = ConnectorStats()
        self._events: KVEvents | None = None

    def bind(self, manager: Any) -> None:
        self._manager = manager

    def open(self, ranks: list[Welcome]) -> None:
        if self._is_open:  # vLLM repeats the handshake at every waking
            return
        config, manager, self._is_open = self._vllm_config, self._manager, True
        shape = describe_engine(self._kv_cache_config, [rank.parts for rank in ranks])
        self._stop_if(find_reason_against_reuse(config) or _obstacle(self._kv_cache_config, ranks))
        if self._handoff_sibling:
            logger.info("Hand-offs are left to %s", self._handoff_sibling)
        identity = _identity(config, shape, ranks)
        model = blake3(identity.weights + identity.config).digest(16)
        store = self._store = self._open_store(shape, ranks) if self._is_on else None
        endpoints = tuple(rank.endpoint for rank in ranks)
        self._jobs = JobBook(Setup(shape, endpoints, model, store.address if store else None))
        self._lookups = None
        if store:
            shared = SharedPrefixes(store, TilingList(store, model, shape))
            shared.introduce()
            self._lookups = Lookups(shared, shape)
            self._owned.callback(self._lookups.close)
            if events := KVEvents.if_wanted(manager, shared, shape):
                self._events, self._jobs.on_stored = events, self._follow
                self._owned.callback(events.close)
        options = self._settings.get_values(CONNECTION_SETTINGS) | {"listen": ()}
        claims = Claims(self._owned.enter_context(Agent(**options)))
        self._prompts = Prompts(identity, config.num_prefill_lookahead_tokens, config.lora_config)
        self._owned.callback(self._prompts.close)
        self._loading = Loading(manager, self._jobs, claims, self._lookups, self._stats)
        self._reporter = Reporter(store)
        self._owned.callback(self._reporter.close)
        self._saves = SaveQueue(manager.block_pool, self._jobs, self._stats)
        self._saving = Saving(config, manager, shape.groups, self._saves)
        self._lending = Lending(config, manager, self._jobs, self._settings, self._stats)

    def add(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # any client can set it, and vLLM would die of it
        # A resumable request's prompt changes as its input streams in.
        is_cached = self._is_on and not request.resumable
        if self._is_on and has_shifted_positions(request):
            self._notices.warn("A request is not cached, as it lacks its media. Send them with it.")
            isolate(request)
            is_cached = False
        prompt = self._prompts.read(request) if is_cached else ready(None)
        deadline = time.monotonic() + self._settings.timeout_s
        params = request.kv_transfer_params or {}
        limits = parse_request_limits(params, self._notices.warn)
        if self._is_consumer_only:
            limits = limits._replace(max_save_tokens=0)
        tracked = self._tracked[request.request_id] = Tracked(request, prompt, deadline, limits)
        tracked.is_loaded_by_sibling = self._is_siblings_handoff(request)
        if params.get(TICKET) is not None:
            with self._surviving("Reading a ticket"):
                self._loading.take_ticket(tracked, params[TICKET])
        if params.get("do_remote_decode") and is_cached and not self._handoff_sibling:
            self._lending.prepare(tracked)

    def match(self, request: Any, local_tokens: int) -> int | None:
        tracked = self._tracked[request.request_id]
        if self._is_siblings_handoff(request):
            return 0  # a MultiConnector would prefer a shorter hit from an earlier child
        with self._surviving("A lookup"):
            return self._loading.match(tracked, local_tokens) if self._is_on else 0
        tracked.account.fail(request.num_tokens - 1, "error")
        return 0

    def is_handed_off(self, request: Any) -> bool:
        return self._tracked[request.request_id].handed_off is not None

    def sources(self, request: Any, tokens: int) -> dict[Outcome, int]:
        """Where the tokens that are about to be loaded come from."""
        tracked = self._tracked[request.request_id]
        start = tracked.local_tokens
        return count_tokens(tracked.account.finding.sources, start, start + tokens)

    def admit(self, request: Any, tokens_to_load: int) -> None:
        tracked = self._tracked[request.request_id]
        tracked.is_computing, tracked.due = False, 0
        tracked.states.clear()
        if tokens_to_load:
            self._loading.start(tracked, tokens_to_load)
        elif tracked.load_id is None:
            self._loading.drop_lookup(tracked)
            self._loading.drop_ticket(tracked)

    def orders(self, output: Any) -> Orders:
        requests = self._tracked
        self._loading.time_prefills()
        self._saves.cancel_overwritten_saves()
        self._saves.blocks.release_abandoned()
        if self._lookups:
            self._saving.note_states(output, requests)
        for request_id, tokens in output.num_scheduled_tokens.items():
            tracked = requests[request_id]
            if tracked.request.num_nans_in_logits:  # vLLM keeps only the latest step's count
                tracked.has_nan_logits = True
            if (computed := tracked.request.num_computed_tokens + tokens) >= tracked.due:
                if not tracked.is_recorded:
                    self._record(tracked)
                with self._surviving("Starting a save or a hand-off"):
                    self._advance(tracked, computed)
        if self._lookups:
            self._lookups.end_step()
        return self._jobs.take_orders()

    def hear(self, results: Results | None) -> None:
        if results:
            self._stop_if(results.obstacle)
            self._jobs.hear(results.ended)
        self._saves.blocks.release_abandoned()

    def accept_step(self) -> None:
        """Release the saves that waited for the step whose output vLLM has just processed."""
        with self._surviving("Starting a save"):
            self._saves.send_accepted_saves()

    def finish(self, request: Any) -> dict[str, Any] | None:
        tracked = self._tracked.pop(request.request_id)
        self._loading.time_prefills()
        if tracked.load_id is not None:  # the load's end lets go of the ticket
            self._jobs.cancel(tracked.load_id)
        else:
            self._loading.drop_ticket(tracked)
        has_kv = tracked.is_computing and request.num_computed_tokens  # none after a preemption
        is_sound = has_kv and request.status != RequestStatus.FINISHED_ERROR
        with self._surviving("Starting a save"):
            self._saves.finish_request(tracked)
            if is_sound and self._may_save(tracked) and not tracked.handoff_id:
                self._saving.finish(tracked)
        if request.status not in _COMPLETE:
            self._lending.cancel(tracked)
        if self._handoff_sibling and self._is_on:
            with self._surviving("Describing a hand-off"):
                return sibling_handoffs.build_prefill_reply(tracked)
        return self._lending.reply(tracked)

    def needs_steps(self) -> bool:
        """Ranks can report only in a step, and an idle engine makes none unless it is asked to."""
        holds_blocks = self._lending.open_count or self._saves.needs_steps()
        awaits_events = self._events and (self._saves.active_count or self._events.needs_steps())
        return bool(holds_blocks or awaits_events or self._jobs.has_unsent())

    def frees_blocks_next_step(self) -> bool:
        return bool(self._saves.blocks.abandoned())

    def reset(self) -> bool:
        """Handle a reset of the connector's cache, and return whether it did what was asked.

        Pausing and sleeping leave the store alone: its keys still name what they hold, and vLLM
        would raise on False. An operator's reset clears a store that only this engine uses.
        """
        self._saves.cancel_all_saves()
        if self._store is None or is_called_from("_reset_caches"):
            return True
        if not self._is_store_private:
            logger.warning(
                "The reset failed, because other models may use the store at %s. To remove its "
                "entries, run `kvferry clear` with that address.",
                self._store.address,
            )
            return False
        for engine_core in list_callers(EngineCore)[:1]:
            engine_core.collective_rpc(STOP_SAVES_METHOD)  # or one could commit after the clear
        try:
            self._store.clear()
        except KVFerryError as error:
            logger.warning("The reset failed. %s", error)
            return False
        return True

    def take_events(self) -> list[Any]:
        if self._events:
            with self._surviving("Making KV events"):
                return self._events.take()
        return []

    def take_stats(self) -> ConnectorStats | None:
        return self._stats.take()

    def close(self) -> None:
        self._owned.close()

    def _follow(self, tracked: Tracked, stop: int) -> None:
        if self._events and self._is_on:
            with self._surviving("Making KV events"):
                self._events.follow(tracked, stop)

    def _record(self, tracked: Tracked) -> None:
        tracked.is_recorded = True
        with self._surviving("Counting a request"):
            self._stats.records.append(record := self._loading.record(tracked))
            self._reporter.add(record, tracked.request.request_id)

    def _advance(self, tracked: Tracked, computed: int) -> None:
        request, prompt_tokens = tracked.request, tracked.request.num_prompt_tokens
        if not tracked.is_computing:
            tracked.resumed_at = request.num_computed_tokens
        tracked.is_computing, tracked.due = True, 0 if computed < prompt_tokens else math.inf
        if not self._is_on:
            return
        if tracked.tokens_to_lend and request.num_computed_tokens < prompt_tokens <= computed:
            self._lending.lend(tracked)
        if self._may_save(tracked):
            self._saving.advance(tracked, computed)

    def _may_save(self, tracked: Tracked) -> bool:
        if not self._is_on or self._store is None:
            return False
        if tracked.limits.max_save_tokens == 0 or tracked.has_nan_logits:
            return False
        if tracked.is_loaded_by_sibling:
            return sibling_handoffs.has_matching_fingerprint(tracked)
        return True

    def _is_siblings_handoff(self, request: Any) -> bool:
        return self._handoff_sibling is not None and sibling_handoffs.is_decode_request(request)

    @contextlib.contextmanager
    def _surviving(self, work: str) -> Iterator[None]:
        """For work that a request can go without."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - no fault here may reach the engine
            self._notices.crash(work, error)

    def _stop_if(self, obstacle: str) -> None:
        if obstacle and self._is_on:
            self._is_on = False
            logger.warning("Nothing is cached or handed off, because %s.", obstacle)

    def _open_store(self, shape: Shape, ranks: list[Welcome]) -> Store | None:
        config, settings = self._vllm_config, self._settings
        if not shape.stored_parts() or hit_step(shape.groups) >= config.model_config.max_model_len:
            logger.warning(
                "No store is used, because this engine keeps no state to resume from. "
                "Start it with --enable-prefix-caching."
            )
            return None
        if settings.store is None and {rank.host for rank in ranks} != {socket.gethostname()}:
            logger.warning("No store is used, because the ranks span hosts. Name a tcp:// store.")
            return None
        # Data-parallel engines on one host share an embedded store, and so its budget.
        family = re.sub(r"(_dp\d+)+$", "", config.kv_transfer_config.engine_id)
        address = private_address(blake3(family.encode()).digest(8))
        store = self._owned.enter_context(open_store(settings, address))
        self._is_store_private = store.address == str(address) and not settings.object_store
        logger.info("Prefixes are kept in the store at %s", store.address)
        return store


def _obstacle(kv_cache_config: Any, ranks: list[Welcome]) -> str:
    if not kv_cache_config.kv_cache_groups:
        return "this model keeps no KV"
    if len({(rank.weights, rank.config) for rank in ranks if not rank.obstacle}) > 1:
        return "the ranks have different copies of the model's files"
    return next(filter(None, (rank.obstacle for rank in ranks)), "")


def _identity(vllm_config: Any, shape: Shape, ranks: list[Welcome]) -> Identity:
    cache = vllm_config.cache_config
    dtypes = cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    window_dtype = getattr(cache, "sliding_window_cache_dtype", None)
    scales = {(name, *values) for rank in ranks for name, values in rank.kv_scales.items()}
    return Identity(
        weights=ranks[0].weights,
        config=ranks[0].config,
        kv_dtype=repr((*dtypes, window_dtype, sorted(cache.kv_cache_dtype_skip_layers))),
        kv_scales=msgspec.msgpack.encode(sorted(scales)),
        # What follows a bounded replay is approximate, and not for an engine that is exact.
        group="all" if all(group.is_stored for group in shape.groups) else "replayed",
    )

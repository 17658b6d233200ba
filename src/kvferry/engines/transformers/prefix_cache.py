"""`PrefixCache`: a model's generate, with prefixes reused from a store or a prefill process."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self, cast

import torch
from transformers import DynamicCache

from kvferry.cache.accounts import Account
from kvferry.cache.handoff import HandOffs
from kvferry.cache.payoff import Payoff
from kvferry.cache.prefix import Reuse
from kvferry.cache.reporting import Reporter
from kvferry.cache.sharing import SharedPrefixes
from kvferry.cluster.connect import open_store
from kvferry.engines.transformers.batch import Row, prompt_lengths, read_rows
from kvferry.engines.transformers.cached_model import CachedModel
from kvferry.engines.transformers.contents import check_kind, length_of, new_cache
from kvferry.engines.transformers.fingerprint import Fingerprint
from kvferry.engines.transformers.generation import Generation
from kvferry.engines.transformers.loading import BatchLoader
from kvferry.engines.transformers.offering import (
    filling,
    handed_contents,
    handed_tokens,
    room_for_hand_off,
)
from kvferry.engines.transformers.origin import Origin, check_holds, origin_of
from kvferry.engines.transformers.passes import compute_to
from kvferry.engines.transformers.replay import Replayer
from kvferry.engines.transformers.saving import BatchSaver, Keepsakes
from kvferry.engines.transformers.support import refuse
from kvferry.engines.transformers.tensors import whole_pages
from kvferry.engines.transformers.validity import (
    attach_forward_log,
    find_invalid_reason,
    install_forward_hooks,
)
from kvferry.errors import (
    ClosedError,
    LayoutError,
    SettingsError,
    TicketError,
    UnsupportedModelError,
)
from kvferry.native.interrupts import Mutex
from kvferry.settings import load_settings
from kvferry.store.client import Store
from kvferry.telemetry.notices import Notices
from kvferry.transfer.agent import Agent
from kvferry.transfer.handles import Offer

logger = logging.getLogger(__name__)

Tickets = str | Sequence[str | None] | None


def _listed(ticket: Tickets) -> Sequence[str | None]:
    tickets = [] if ticket is None else ticket if isinstance(ticket, list | tuple) else [ticket]
    for each in tickets:
        if not isinstance(each, str | None):
            raise TicketError(f"Pass offer.ticket, which is a str, not the {type(each).__name__}.")
    return cast(Sequence[str | None], tickets)


class PrefixCache:
    """`store` is a client or an address; with neither, it is what `kvferry.connect()` finds.

    Prompts under different salts share nothing. `agent` carries hand-offs, and by default is
    made on first use. `replay="bounded"` allows an approximate way to rebuild sliding windows.
    `last` tells what the latest call reused.
    """

    def __init__(
        self,
        model: Any,
        store: Store | str | None = None,
        *,
        salt: str | bytes | None = None,
        agent: Agent | None = None,
        replay: Literal["exact", "bounded"] = "exact",
    ) -> None:
        if not isinstance(salt, str | bytes | None):
            raise SettingsError(f"The salt must be str or bytes, not {type(salt).__name__}.")
        if not isinstance(agent, Agent | None):
            raise SettingsError("agent must be a kvferry.Agent, such as Agent(listen=ADDRESS).")
        if replay not in ("exact", "bounded"):
            raise SettingsError(f'replay must be "exact" or "bounded", not {replay!r}.')
        self.model, self.last = model, Reuse()
        self._closed, self._notices = False, Notices(logger)
        self._cached = CachedModel(model, salt or b"", replay == "bounded", self._notices)
        self._inner = self._cached.inner
        self._owned = contextlib.ExitStack()
        if not isinstance(store, Store):
            store = self._owned.enter_context(open_store(load_settings({"store": store})))
        self.store = store
        self._shared, self._payoff = SharedPrefixes(store), Payoff(store.address)
        self._reporter = Reporter(store)
        self._owned.callback(self._reporter.close)
        self._agent, self._agent_lock = agent, Mutex()
        self._hand_offs = HandOffs(self._get_agent)
        self._owned.callback(weakref.finalize(self, install_forward_hooks(model, self._inner)))

    def generate(
        self,
        input_ids: Any = None,
        generation_config: Any = None,
        *,
        ticket: Tickets = None,
        **options: Any,
    ) -> Any:
        """Returns what `model.generate` does, and saves the prompt and the reply.

        `ticket` is from `prefill` in another process, or a list with one for each row.
        """
        input_ids = options.pop("inputs", None) if input_ids is None else input_ids
        if generation_config is not None:
            options["generation_config"] = generation_config
        generation = Generation(self.model, self._inner, input_ids, options)
        if generation.obstacle:
            lengths = prompt_lengths(
                input_ids, options.get("attention_mask"), options.get("inputs_embeds")
            )
            self._go_without(generation.obstacle, ticket, lengths)
            return self.model.generate(input_ids, **options)
        fingerprint, mask = self._fingerprint(), generation.attention_mask
        rows = self._cached.rows(fingerprint, input_ids, mask, generation.position_ids)
        past, origin = self._load(fingerprint, input_ids, rows, ticket)
        if self._payoff.is_in_doubt:
            tokens = sum(input_ids.shape[1] - max(row.start, length_of(past)) for row in rows)
            generation.time_prefill(partial(self._payoff.note_prefill, tokens))
        self._take_states(input_ids, rows, past, origin, mask)
        if generation.copies > 1:
            order: Any = torch.arange(len(rows), device=input_ids.device).repeat_interleave(
                generation.copies
            )
            past.reorder_cache(order)  # recurrent layers have no batch_repeat_interleave
        output = self.model.generate(input_ids, **options | generation.overrides | {"cache": past})
        if self._may_save(origin, self._fingerprint()) and self._is_valid(past, origin.kept):
            shape = self._cached.shape(fingerprint)
            saver = BatchSaver(self._shared, shape, past, origin.kept, generation.copies)
            saver.save_turns(rows, origin.chains, generation.replies(rows, output))
        origin.kept.states.clear()  # the output may live long
        return output

    def load(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        *,
        ticket: Tickets = None,
    ) -> DynamicCache:
        """A cache of the first `get_seq_length()` columns, which are always fewer than all.

        Pass the mask and positions of the whole prompt, as the model's forward will get them.
        """
        fingerprint = self._fingerprint()
        self._cached.require_positions(fingerprint, position_ids)
        rows = self._cached.rows(fingerprint, input_ids, attention_mask, position_ids)
        return self._load(fingerprint, input_ids, rows, ticket)[0]

    def save(
        self, input_ids: Any, past: Any, attention_mask: Any = None, position_ids: Any = None
    ) -> int:
        """Stores the cache that `input_ids` produced, and counts the tokens that are now stored."""
        fingerprint, origin = self._fingerprint(), origin_of(past)
        rows = self._cached.rows(fingerprint, input_ids, attention_mask, position_ids)
        kept = origin.kept if origin else Keepsakes()
        check_kind(past, self._inner.config)
        if not self._is_valid(past, kept):
            return 0
        check_holds(past, input_ids)
        if not (length_of(past) and self._may_save(origin, fingerprint)):
            return 0
        saver = BatchSaver(self._shared, self._cached.shape(fingerprint), past, kept, 1)
        chains = [self._cached.chain(fingerprint, row) for row in rows]
        return sum(map(saver.save, range(len(rows)), rows, chains))

    def prefill(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        ttl_s: float | None = None,
        on_offer: Callable[[Offer], object] | None = None,
    ) -> Offer:
        """Computes one unpadded prompt's KV, and offers it. Give `offer.ticket` to the decoder.

        `on_offer` gets the offer before the work begins, so the decoder can pull layer by layer.
        """
        rows = read_rows(input_ids, attention_mask)
        if len(rows) != 1 or len(rows[0].tokens) != input_ids.shape[1]:
            raise LayoutError("prefill takes one prompt with no padding. Call it for each.")
        fingerprint = self._fingerprint()
        past, origin = self._load(fingerprint, input_ids, rows, None)
        if fingerprint.obstacle:
            refuse(fingerprint.obstacle)
        (chain,), shape = origin.chains, self._cached.shape(fingerprint)
        tokens, key, offer = handed_tokens(chain.tokens), chain.key(chain.tokens), None
        with contextlib.ExitStack() as stack:
            if on_offer:
                room = room_for_hand_off(shape, shape.new_full(1, tokens), tokens)
                offer = self._hand_offs.offer(whole_pages(room), key, ttl_s, ready_layers=0)
                stack.enter_context(filling(offer, room, shape, past))
                on_offer(offer)
            self._take_states(input_ids, rows, past, origin, None)
            compute_to(self.model, self._inner, input_ids, past, tokens, None)
            if self._fingerprint() != fingerprint:
                refuse("its weights changed during the prefill")
            if reason := find_invalid_reason(past, origin.kept):
                raise UnsupportedModelError(
                    f"Cannot hand off this prompt's cache, because {reason}. Check the weights, "
                    f"or use a dtype with a wider range than {self._inner.dtype}."
                )
        BatchSaver(self._shared, shape, past, origin.kept, 1).save(0, rows[0], chain)
        return offer or self._hand_offs.offer(whole_pages(handed_contents(shape, past)), key, ttl_s)

    def close(self) -> None:
        """Closes the store client and the agent, unless they were passed in."""
        self._closed = True
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(
        self, fingerprint: Fingerprint, input_ids: Any, rows: list[Row], ticket: Tickets
    ) -> tuple[DynamicCache, Origin]:
        tickets = _listed(ticket) or [None] * len(rows)
        if len(tickets) != len(rows):
            raise LayoutError(f"There are {len(rows)} rows. Pass a ticket, or None, for each.")
        if fingerprint.obstacle:
            self._go_without(
                fingerprint.obstacle, ticket, [input_ids.shape[1] - row.start for row in rows]
            )
            past, kept, chains = new_cache(self._inner.config), Keepsakes(), []
        else:
            shape = self._cached.shape(fingerprint)
            chains = [self._cached.chain(fingerprint, row) for row in rows]
            reuse = Reuse(prompt_tokens=sum(len(row.tokens) for row in rows))
            replayer = Replayer(self.model, self._inner, shape)
            loader = BatchLoader(
                self._shared, self._hand_offs, shape, replayer, self._payoff, reuse
            )
            loaded = loader.load(rows, chains, tickets, input_ids.shape[1])
            past, kept = loaded.past, Keepsakes(loaded)
            self._report(reuse)
            kept.prepare(shape, past, rows)
        loaded_ids = input_ids[:, : length_of(past)].long().clone()
        origin = Origin(fingerprint, loaded_ids, self._cached.is_bounded, kept, chains)
        origin.attach_to(past)
        attach_forward_log(past)
        return past, origin

    def _take_states(
        self, input_ids: Any, rows: list[Row], past: Any, origin: Origin, mask: Any
    ) -> None:
        """Computes most of a recurrent model's prompts, pausing wherever a snapshot is due."""
        if not origin.fingerprint.obstacle:
            shape = self._cached.shape(origin.fingerprint)
            for column in origin.kept.state_columns(shape, rows, input_ids.shape[1]):
                compute_to(self.model, self._inner, input_ids, past, column, mask)
                origin.kept.keep_states(past, rows)

    def _may_save(self, origin: Origin | None, now: Fingerprint) -> bool:
        if origin and origin.fingerprint.obstacle:
            return False
        if origin and origin.is_bounded and not self._cached.is_bounded:
            self._notices.warn('Not saving a cache that was loaded with replay="bounded".')
            return False
        if now.obstacle or (origin.fingerprint != now if origin else self._cached.has_changed):
            self._notices.warn(
                "Not saving a cache that may come from other weights than the model has now. "
                "After a change, start from the cache that load returns."
            )
            return False
        return True

    def _is_valid(self, past: Any, kept: Keepsakes) -> bool:
        """Return whether all passes on `past` succeeded, and log the reason if not."""
        reason = find_invalid_reason(past, kept)
        if reason:
            self._notices.warn(f"Not saving a cache, because {reason}.")
        return reason is None

    def _go_without(self, obstacle: str, ticket: Tickets, lengths: list[int]) -> None:
        self._notices.warn(f"Running without the prefix cache, because {obstacle}.")
        records = [Account().record(length, own=0, reused=0, hit=0) for length in lengths]
        self._report(Reuse(prompt_tokens=sum(lengths), records=records))
        for each in filter(None, _listed(ticket)):
            self._hand_offs.decline(each)

    def _report(self, reuse: Reuse) -> None:
        self.last = reuse
        for record in reuse.records:
            self._reporter.add(record)

    def _fingerprint(self) -> Fingerprint:
        if self._closed:
            raise ClosedError("This PrefixCache is closed. Make a new one.")
        return self._cached.fingerprint()

    def _get_agent(self) -> Agent:
        with self._agent_lock:
            if self._agent is None:
                self._agent = self._owned.enter_context(Agent())
            return self._agent

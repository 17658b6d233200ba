"""A prefix handed from one engine to another. Its key binds the ticket to prompt and model."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from kvferry.cache.accounts import reason_for, reason_for_ticket
from kvferry.cache.prefix import Prefix, Reuse
from kvferry.errors import KVFerryError
from kvferry.kv.layout import Shard
from kvferry.memory.pages import Pages
from kvferry.native.jit import Ints
from kvferry.telemetry.notices import Notices
from kvferry.transfer.agent import Agent
from kvferry.transfer.handles import Offer, Transfer
from kvferry.transfer.region import Region

logger = logging.getLogger(__name__)


def offer_prefix(agent: Agent, region: Region, prefix: Prefix, **options: Any) -> Offer:
    pages, _, stop = _cells(prefix)
    return agent.offer(region, pages, tokens=stop, subject=prefix.stretch.keys[-1], **options)


def pull_prefix(
    agent: Agent, region: Region, prefix: Prefix, ticket: str, share: Shard | None = None
) -> Transfer:
    pages, start, _ = _cells(prefix)
    subject = prefix.stretch.keys[-1]
    return agent.pull(ticket, region, pages, skip_tokens=start, shard=share, subject=subject)


def _cells(prefix: Prefix) -> tuple[Ints, int, int]:
    pages, start, stop = prefix.cells()
    if prefix.group.kind == "state":  # its place in the table depends on the engine's block size
        return pages[stop - 1 : stop], 0, 1
    return pages[: prefix.pages.layout.blocks_for(stop)], start, stop


def record(reuse: Reuse, transfer: Transfer) -> None:
    reuse.source, reuse.link, reuse.link_reason = "hand-off", transfer.link, transfer.link_reason
    reuse.nbytes += transfer.nbytes
    reuse.fell_back |= transfer.fell_back


class HandOffs:
    """For an engine of one rank that waits for its loads, and whose pages come and go."""

    def __init__(self, get_agent: Callable[[], Agent]) -> None:
        self._get_agent = get_agent
        self._notices = Notices(logger)

    def offer(
        self, pages: Pages, key: bytes, ttl_s: float | None, ready_layers: int | None = None
    ) -> Offer:
        """Offers the first block, and keeps its memory alive until the offer is done."""
        agent = self._get_agent()
        with contextlib.ExitStack() as cleanup:
            region = cleanup.enter_context(agent.register(pages))
            offer = agent.offer(region, [0], subject=key, ttl_s=ttl_s, ready_layers=ready_layers)
            cleanup.pop_all()
        offer.add_done_callback(lambda _: region.close())
        return offer

    def load(self, ticket: str, pages: Pages, key: bytes, reuse: Reuse) -> bool:
        """Whether the first block arrived. If not, `reuse.failure` says why."""
        transfer = None
        try:
            agent = self._get_agent()
            with agent.register(pages) as region:
                transfer = agent.pull(ticket, region, [0], subject=key)
                transfer.wait()
        except KVFerryError as error:
            reuse.failure = (
                reason_for(error, "peer_unreachable") if transfer else reason_for_ticket(error)
            )
            self._notices.warn(f"Going on without a hand-off. {error}")
            return False
        record(reuse, transfer)
        reuse.seconds += transfer.seconds
        return True

    def decline(self, ticket: str) -> None:
        """Frees the other engine's blocks now rather than when their lease runs out."""
        with contextlib.suppress(KVFerryError):
            self._get_agent().release(ticket)

"""The agent: it owns regions, grants leases on their blocks, and pulls from other agents."""

import contextlib
import math
import operator
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from kvferry.errors import (
    ClosedError,
    KVFerryError,
    LeaseEndedError,
    LimitError,
    SettingsError,
    TicketError,
)
from kvferry.kv.blocks import MAX_BLOCKS, Blocks, checked_blocks
from kvferry.kv.layout import Shard
from kvferry.kv.plan import locate, place
from kvferry.kv.spans import Spans
from kvferry.memory import arena
from kvferry.memory.pages import as_pages, require_writable
from kvferry.memory.sites import work_so_far
from kvferry.native.interrupts import Mutex, run_to_completion
from kvferry.settings import AGENT_SETTINGS, MAX_SECONDS, MIN_SECONDS, load_settings
from kvferry.transfer import protocol
from kvferry.transfer.address import TcpAddress, parse_address
from kvferry.transfer.handles import Offer, Transfer
from kvferry.transfer.lending import Lender
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.listener import private_address
from kvferry.transfer.offering import OfferLease, await_layers, grant, require_apart, subject_digest
from kvferry.transfer.peer import Peer
from kvferry.transfer.protocol import (
    MAX_LEASES,
    Await,
    Claim,
    Release,
    Renew,
)
from kvferry.transfer.pull import Pull, Selection
from kvferry.transfer.readiness import Readiness
from kvferry.transfer.region import Region
from kvferry.transfer.server import Server
from kvferry.transfer.ticket import Ticket, read_ticket, write_ticket

MAX_PEERS = 1024


class Agent:
    """Thread-safe. Keywords are settings, such as `listen`, `links`, `token` and `timeout_s`."""

    def __init__(self, **settings: object) -> None:
        self.settings = load_settings(settings)
        self.settings.reject_unused(AGENT_SETTINGS, "kvferry.Agent")
        addresses = [parse_address(address) for address in self.settings.listen]
        self._only_tcp = set(self.settings.links) == {"tcp"}
        if not (addresses and self._only_tcp):
            addresses.insert(0, private_address())
        self._server = Server(addresses, self.settings)
        self.name, self.boot = self._server.name, self._server.boot
        self.addresses = self._server.addresses
        self.stats = self._server.leases.stats
        self._regions: set[Region] = set()
        self._peers: weakref.WeakValueDictionary[object, Peer] = weakref.WeakValueDictionary()
        self._lock = Mutex()
        self._open_in_pid: int | None = os.getpid()
        self._lender = Lender(self._server.leases, self.settings)
        self._server.start(self._lender.handlers() | {Claim: grant, Await: await_layers})

    def allocate(self, shape: int | Sequence[int], dtype: Any = np.uint8) -> Any:
        """Zeroed memory that agents on this host can map: a tensor for a torch dtype, or an array.

        It is freed with its last view, whatever becomes of this agent.
        """
        return arena.allocate(shape, dtype)

    def register(self, memory: Any, *, lasting: bool = False) -> Region:
        """Takes an array or tensor whose axis 0 is the block, or the result of `paged_kv`.

        With `lasting` it is registered for RDMA now, and otherwise at its second transfer.
        """
        region = Region(as_pages(memory), self._regions)
        if lasting:
            nixl.prepare(self.settings, region.lasting())
        with self._lock:
            self._require_open()
            self._regions.add(region)
            for shared in region.arenas:
                self._lender.share(shared)
        return region

    def offer(
        self,
        region: Region,
        blocks: Blocks,
        *,
        ttl_s: float | None = None,
        readers: int = 1,
        tokens: int | None = None,
        subject: bytes | str = b"",
        lease_id: bytes | None = None,
        ready_layers: int | None = None,
    ) -> Offer:
        """Leases blocks to the holders of a ticket. Leave them unchanged until the offer is done.

        It ends after `readers` pulls, or `ttl_s` after its last renewal. `tokens` marks a partly
        filled last block. Only a pull that names the same `subject` is served. `lease_id`, 16
        secret bytes never used before, lets another process write the ticket ahead of the offer.
        With `ready_layers`, only so many are written yet, and `offer.ready` announces the others.
        """
        pages = self._own(region).pages
        ttl_s = self.settings.lease_s if ttl_s is None else float(ttl_s)
        if not MIN_SECONDS <= ttl_s <= MAX_SECONDS or operator.index(readers) < 1:
            raise SettingsError(
                f"Give a ttl_s from {MIN_SECONDS} to {MAX_SECONDS:g} and at least one reader."
            )
        if lease_id is not None and not (isinstance(lease_id, bytes) and len(lease_id) == 16):
            raise TicketError("Give lease_id as 16 random bytes, or leave it out.")
        offered = place(pages.layout, checked_blocks(blocks, pages.layout.blocks, "blocks"), tokens)

        def spans_of(selection: bytes) -> Spans:
            source, stream = protocol.decode(selection, Selection).apply(offered)
            return locate(source, pages.bases, stream)

        readiness = None
        if pages.site or ready_layers is not None:
            readiness = Readiness(len(pages.layout.shard.layers), pages.site)
            readiness.announce(ready_layers)
        leases = self._server.leases
        ticket = Ticket(self.addresses, self.boot, lease_id or leases.new_id(), ttl_s)
        offer = Offer(write_ticket(ticket, self.settings.tokens), ticket.lease, leases, readiness)
        lease = OfferLease(
            id=ticket.lease,
            locate=spans_of,
            on_free=offer.free,
            ttl_s=ttl_s,
            site=pages.site,
            readers=readers,
            subject=subject_digest(subject),
            is_hand_off=True,
            description=region.description,
            blocks=offered.blocks.tobytes(),
            tokens=offered.tokens,
            readiness=readiness,
        )
        try:
            region.start(offer, lambda: leases.add(lease))
        except BaseException:
            run_to_completion(lambda: leases.roll_back(lease))
            raise
        return offer

    def pull(
        self,
        ticket: str,
        region: Region,
        blocks: Blocks,
        *,
        select: Blocks | None = None,
        skip_tokens: int = 0,
        shard: Shard | None = None,
        subject: bytes | str = b"",
    ) -> Transfer:
        """Starts to copy an offer into `blocks`. Leave them alone until the transfer is done.

        `select` takes only the blocks at those positions of the offer. `skip_tokens` leaves out
        leading tokens, and `shard` layers and heads, that the target gets elsewhere.
        """
        queued_at = time.monotonic()
        pages = self._own(region).pages
        require_writable(pages.writable)
        skipped = max(0, operator.index(skip_tokens)) // pages.layout.block_tokens
        targets = checked_blocks(blocks, pages.layout.blocks, "blocks", unique_from=skipped)
        positions = (
            None if select is None else checked_blocks(select, MAX_BLOCKS, "select").tobytes()
        )
        selection = Selection(shard or pages.layout.shard, positions, operator.index(skip_tokens))
        offer, peer = self._find(ticket)
        if offer.boot == self.boot:
            require_apart(self._server.leases.renew(offer.lease), region, targets[skipped:])
        if peer.held_leases >= MAX_LEASES:
            raise LimitError(f"{MAX_LEASES:,} pulls from one peer are pending. Wait for some.")
        claim, work = Claim(offer.lease, subject_digest(subject)), work_so_far(pages.site)
        pull = Pull(peer, claim, selection, pages, targets, queued_at, work)
        transfer = Transfer(pull.run, peer.workers, self.stats)
        transfer.add_cleanup(peer.let_go)
        try:
            peer.hold(transfer, offer.lease, offer.ttl_s)
            region.start(transfer, transfer.start)
        except BaseException:  # the caller gets no handle, so nothing may write to its blocks
            run_to_completion(transfer.cancel_and_wait)
            raise
        return transfer

    def renew(self, ticket: str) -> None:
        """Gives an offer its whole ttl_s again. A pull does this by itself."""
        offer, peer = self._find(ticket)
        peer.tell(Renew(offer.lease))

    def keep(self, ticket: str, limit_s: float = math.inf) -> Callable[[], None]:
        """Renews an offer for up to `limit_s`. Returns a function to release it. Neither waits."""
        offer, peer = self._find(ticket)

        def tell_owner() -> None:
            with contextlib.suppress(KVFerryError):  # it will expire instead
                peer.tell(Release(offer.lease))

        def release() -> None:
            peer.let_go(release)
            with contextlib.suppress(RuntimeError):  # no thread could start
                peer.workers.submit(tell_owner)

        try:
            peer.hold(release, offer.lease, offer.ttl_s, is_urgent=True, limit_s=limit_s)
        except BaseException:
            run_to_completion(lambda: peer.let_go(release))
            raise
        return release

    def release(self, ticket: str) -> None:
        """Ends an offer without pulling it. An offer that has already ended is no error."""
        offer, peer = self._find(ticket)
        try:
            peer.tell(Release(offer.lease))
        except LeaseEndedError:  # its owner has restarted
            return

    def _find(self, text: str) -> tuple[Ticket, Peer]:
        ticket = read_ticket(text, self.settings.tokens)
        with self._lock:
            self._require_open()
            peer = self._peers.get((ticket.boot, ticket.addresses))
            if peer is None:
                peer = self._peers[ticket.boot, ticket.addresses] = self._new_peer(ticket)
        return ticket, peer

    def _new_peer(self, ticket: Ticket) -> Peer:
        if len(self._peers) >= MAX_PEERS:
            raise LimitError(f"This agent has {MAX_PEERS} live peers. Use a second agent.")
        try:
            addresses = [parse_address(address) for address in ticket.addresses]
        except SettingsError as error:
            raise TicketError(f"The ticket is damaged: {error}") from None
        addresses.sort(key=lambda address: isinstance(address, TcpAddress) != self._only_tcp)
        return Peer(addresses, self.settings, ticket.boot)

    def _own(self, region: Region) -> Region:
        self._require_open()
        if not isinstance(region, Region):
            raise TypeError(f"Pass the result of agent.register, not a {type(region).__name__}.")
        if region not in self._regions:
            raise ClosedError("The region is closed, or another agent's. Register the memory.")
        return region

    def _require_open(self) -> None:
        if self._open_in_pid != os.getpid():
            raise ClosedError("The agent is closed, or was made before a fork. Make a new one.")

    def close(self) -> None:
        """Revokes every offer and cancels every pull. Returns when their I/O has stopped."""
        if self._open_in_pid != os.getpid():
            return
        with self._lock:
            was_open, self._open_in_pid = self._open_in_pid, None
        if was_open:
            for region in self._regions.copy():
                region.close(cancel=True)
            for peer in list(self._peers.values()):
                peer.close()
            self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Choosing the best link that works between some of a peer's memory and some of ours."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.errors import LinkError
from kvferry.memory.sites import Site
from kvferry.native.jit import Ints
from kvferry.settings import LINKS
from kvferry.transfer.links import cma
from kvferry.transfer.links.mapped import View
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.peer import Peer
from kvferry.transfer.pool import Session

_RDMA_RETRY_S = 60.0
_PACKED = "tcp is compressed, as the link is slow"
_ENCRYPTED_BY_PEER = "tcp is encrypted, as tls=false is not set on the peer"
_UNSHARED = "CUDA cannot share the peer's memory, as with expandable segments or sleep mode"


class Memory(NamedTuple):
    """Where a peer keeps its planes. Only one on this host gives more than `on_gpu`."""

    arenas: Sequence[bytes]  # for each plane; empty unless all can be mapped
    offsets: Sequence[int]  # of each plane in its arena
    bases: Ints | None = None  # of each plane in the peer's own address space
    on_gpu: bool = False


@dataclass
class Route:
    peer: Peer
    memory: Memory
    link: str
    reason: str  # why no faster way was used; empty for the fastest
    view: View | None = None  # for shm and cuda-ipc
    is_pinned: bool = False  # for shm with a GPU
    fell_back: bool = False  # to tcp, although both sides allow something faster that should work

    def fall_back(self, error: Exception) -> None:
        self.link, self.reason = "tcp", "; ".join(filter(None, [self.reason, f"nixl: {error}"]))
        self.fell_back = True

    def note_packing(self, is_packed: bool) -> None:
        if is_packed and _PACKED not in self.reason:
            self.reason = "; ".join(filter(None, [self.reason, _PACKED]))

    def avoid_rdma(self, error: Exception) -> None:
        """Two hosts may both have RDMA, on fabrics that do not meet."""
        self.peer.rdma_fault = time.monotonic() + _RDMA_RETRY_S, str(error)


def allows_tcp(session: Session) -> bool:
    return "tcp" in session.settings.links and "tcp" in session.welcome.links


def choose_route(
    peer: Peer, session: Session, memory: Memory, site: Site, *, writing: bool = False
) -> Route:
    reasons = []
    for link in LINKS:
        if not _could_serve(link, session, memory):
            continue
        try:
            view = _prepare(link, peer, session, memory, site, writing)
        except LinkError as obstacle:
            reasons.append(f"{link}: {obstacle}")
            continue
        is_pinned = False
        if view and site and link == "shm":
            unpinned = site.gpu.pin(view.arenas())
            reasons += [f"shm is staged, as {unpinned}"] if unpinned else []
            is_pinned = not unpinned
        if link == "tcp" and session.channel.tls and session.settings.tls is False:
            reasons.append(_ENCRYPTED_BY_PEER)
        fell_back = link == "tcp" and _expects_better(peer, session)
        return Route(peer, memory, link, "; ".join(reasons), view, is_pinned, fell_back)
    raise LinkError(f"No link to {session.address} works ({'; '.join(reasons)}). Allow tcp.")


def _expects_better(peer: Peer, session: Session) -> bool:
    others = {*session.settings.links} & {*session.welcome.links} - {"tcp"}
    return bool(others and session.is_near) or time.monotonic() < peer.rdma_fault[0]


def _could_serve(link: str, session: Session, memory: Memory) -> bool:
    """If not, it is not worth a reason."""
    if link == "nixl":
        return memory.on_gpu or not session.channel.is_local or not allows_tcp(session)
    if link == "cma" and memory.bases is None:
        return False
    return link == "tcp" or memory.on_gpu == (link == "cuda-ipc")


def require_reachable(link: str, peer: Peer, session: Session) -> None:
    """Raises LinkError with the reason if `link` could reach none of the peer's memory."""
    if link not in session.settings.links:
        raise LinkError("not among this side's links")
    if link == "nixl":
        _require_no(_rdma_obstacle(peer, session))
    elif link not in session.welcome.links:
        raise LinkError("not among the peer's links")
    elif link != "tcp" and not session.channel.is_local:
        raise LinkError("the peer was reached by TCP, not by a Unix socket on this host")
    elif link == "cma":
        if link not in session.obstacles:
            welcome = session.welcome
            session.obstacles[link] = cma.obstacle(session.pid, welcome.boot_address, welcome.boot)
        _require_no(session.obstacles[link])


def _prepare(
    link: str, peer: Peer, session: Session, memory: Memory, site: Site, writing: bool
) -> View | None:
    """Raises LinkError with the reason if `link` cannot reach this memory."""
    require_reachable(link, peer, session)
    if link == "shm":
        _require_no(not memory.arenas and "the peer's memory is not from Agent.allocate")
        # The driver pins only what is writable.
        way = writing or site is not None
        return peer.arenas.view(session.channel, memory.arenas, memory.offsets, way)
    if link == "cuda-ipc":
        if site is None:
            raise LinkError("the target is not on a GPU")
        _require_no(not memory.arenas and _UNSHARED)
        return peer.arenas.view(session.channel, memory.arenas, memory.offsets, site.gpu)
    return None


def _rdma_obstacle(peer: Peer, session: Session) -> str | None:
    if "nixl" not in session.welcome.links:
        return "the peer has no RDMA, or does not allow it; run `kvferry doctor` there"
    until, fault = peer.rdma_fault
    if time.monotonic() < until and allows_tcp(session):
        return f"it failed a moment ago: {fault}"
    return nixl.obstacle(session.settings)


def _require_no(obstacle: str | bool | None) -> None:
    if obstacle:
        raise LinkError(obstacle)

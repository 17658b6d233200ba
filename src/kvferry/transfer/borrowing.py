"""Moving bytes under a peer's lease: copy them by a route, and confirm."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.errors import LinkError, PeerTimeoutError
from kvferry.kv.pairing import cut
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory import staging
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.memory.sites import Located, wipe
from kvferry.native.interrupts import run_to_completion
from kvferry.native.jit import Ints
from kvferry.transfer import striping
from kvferry.transfer.links import cma
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.pool import Session
from kvferry.transfer.protocol import Done, Expose, Fetch, Finish, Read, Write
from kvferry.transfer.routing import Route, allows_tcp


class Loan(NamedTuple):
    """Some bytes of a peer's memory."""

    lease: bytes
    selection: bytes  # names them to the peer, for a link on which it does the sending
    locate: Callable[[Ints], Spans]  # finds them here, given where the planes start


def read(
    session: Session,
    route: Route,
    loan: Loan,
    target: Located,
    confirm: Callable[[], Any] | None = None,
) -> Any:
    """Fills `target`, and returns only if the lease outlived the copy.

    That ends this reader's use of it, unless `confirm` asks the owner in another way.
    """
    # The owner cannot stop a one-sided or spliced read, which may have caught the blocks' next use.
    may_touch_all = route.link in ("nixl", "tcp") or target.site

    def wipe_target() -> None:
        touched_bytes = session.abort.control.touched_bytes
        wipe(target, total_bytes(target.spans) if may_touch_all else touched_bytes)

    try:
        _by_best_link(session, route, lambda: _fill(session, route, loan, target))
        return confirm() if confirm else session.channel.call(Finish(loan.lease), Done)
    except BaseException:
        run_to_completion(wipe_target)
        raise


def write(session: Session, route: Route, loan: Loan, source: Located) -> None:
    """Copies `source` to the peer's reservation."""
    if not route.view:
        _by_best_link(session, route, lambda: _drain(session, route, loan, source))
        return
    # The peer reuses a mapped reservation as soon as its connection is shut down. So a cancellation
    # may stop the copy, but must not touch the connection until the copy has ended.
    session.abort.unwatch()
    session.abort.check()
    _drain(session, route, loan, source)
    session.abort.watch(session.channel)


def _by_best_link(session: Session, route: Route, move: Callable[[], None]) -> None:
    if route.link != "nixl" or not allows_tcp(session):
        move()
        return
    try:
        move()
    except PeerTimeoutError as error:
        route.avoid_rdma(error)
        raise
    except LinkError as error:
        route.fall_back(error)
        move()
        route.avoid_rdma(error)


def _fill(session: Session, route: Route, loan: Loan, target: Located) -> None:
    control, nbytes = session.abort.control, total_bytes(target.spans)
    if route.view and target.site and (route.is_pinned or route.link == "cuda-ipc"):
        _copy_by_gpu(session, route, route.view.spans(loan.locate), target.spans, target)
    elif route.view:
        _read_host(session, copy, route.view.spans(loan.locate), target)
    elif route.link == "cma" and route.memory.bases is not None:
        source = loan.locate(route.memory.bases)
        _read_host(session, functools.partial(cma.read, session.pid), source, target)
    elif route.link == "tcp":
        lane = functools.partial(Read, loan.lease, loan.selection, nbytes)
        pace, is_staged = route.peer.read_pace, route.memory.on_gpu
        route.note_packing(
            striping.receive(session, lane, target, pace, is_source_staged=is_staged)
        )
    elif nbytes:
        request = Expose(loan.lease, loan.selection, nbytes)
        nixl.receive(session.settings, session.channel, target, control, request)


def _drain(session: Session, route: Route, loan: Loan, source: Located) -> None:
    control, nbytes = session.abort.control, total_bytes(source.spans)
    if route.view and route.is_pinned:
        _copy_by_gpu(session, route, source.spans, route.view.spans(loan.locate), source)
    elif route.view:
        _write_host(session, source, route.view.spans(loan.locate))
    elif route.link == "tcp":
        lane = functools.partial(Write, loan.lease, nbytes)
        route.note_packing(striping.send(session, lane, source, route.peer.write_pace))
    elif nbytes:
        nixl.send(session.settings, session.channel, source, control, Fetch(loan.lease, nbytes))


def _read_host(
    session: Session, move: Callable[[Spans, Spans, Control], None], source: Spans, target: Located
) -> None:
    control = session.abort.control
    if target.site is None:
        move(source, target.spans, control)
        return
    with staging.receiving.borrow(control.check) as stage:
        stage.receive(
            target, lambda half, at: move(_beside(source, half, at), half, control), control
        )


def _write_host(session: Session, source: Located, target: Spans) -> None:
    control = session.abort.control
    if source.site is None:
        copy(source.spans, target, control)
        return
    with staging.sending.borrow(control.check) as stage:
        stage.send(source, lambda half, at: copy(half, _beside(target, half, at), control), control)


def _beside(spans: Spans, half: Spans, offset: int) -> Spans:
    return cut(spans, offset, offset + total_bytes(half))


def _copy_by_gpu(
    session: Session, route: Route, source: Spans, target: Spans, ours: Located
) -> None:
    assert route.view
    assert ours.site
    gpu, control = ours.site.gpu, session.abort.control
    if route.is_pinned:
        edges = gpu.edges_with(ours.site.edges, route.view.arenas())
        gpu.run_on_lane(lambda lane: lane.copy_with_host(source, target, edges, control))
    else:
        gpu.run_on_lane(lambda lane: lane.copy_on_device(source, target, control))

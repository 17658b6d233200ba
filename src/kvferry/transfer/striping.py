"""The asking side of the `tcp` link: one stream over several connections."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kvferry.kv.spans import total_bytes
from kvferry.memory import staging
from kvferry.memory.parallel import threads_for, usable_threads
from kvferry.memory.sites import Located
from kvferry.native.interrupts import DaemonThread
from kvferry.native.tasks import register_cancel_callback, run_concurrently
from kvferry.transfer.channel import Channel, threads_in_call
from kvferry.transfer.links import tcp
from kvferry.transfer.links.packing import Pace
from kvferry.transfer.pool import Session
from kvferry.transfer.protocol import MAX_LANES, Done, Message, lane_range

Request = Callable[[int, int, bool], Message]  # for a lane, of so many, and whether it is packed


def receive(
    session: Session, request: Request, target: Located, pace: Pace, *, is_source_staged: bool
) -> bool:
    """Whether it was packed."""
    control = session.abort.control

    def receive_lane(channel: Channel, asking: Message, part: Located) -> None:
        with staging.receiving.borrow_for(part, control.check) as stage:
            channel.call(asking, Done)
            tcp.receive_lane(channel, part, stage, control, packed=packed)

    with _paced(session, pace, target) as packed:
        if target.site or is_source_staged or packed:
            _run_apart(session, request, target, packed, receive_lane)
        else:
            lanes, ranges = _open(session, request, target)
            tcp.receive(lanes, target.spans, ranges, control)
    return packed


def send(session: Session, request: Request, source: Located, pace: Pace) -> bool:
    control = session.abort.control

    def send_lane(channel: Channel, asking: Message, part: Located) -> None:
        with staging.sending.borrow_for(part, control.check) as stage:
            channel.call(asking, Done)
            tcp.send_lane(channel, part, stage, control, packed=packed)
        channel.expect(Done)

    with _paced(session, pace, source) as packed:
        if source.site or packed:
            _run_apart(session, request, source, packed, send_lane)
        else:
            lanes, ranges = _open(session, request, source)
            tcp.send(lanes, source.spans, ranges, control)
            for channel in lanes:
                channel.expect(Done)
    return packed


@contextmanager
def _paced(session: Session, pace: Pace, memory: Located) -> Iterator[bool]:
    nbytes, began = total_bytes(memory.spans), time.perf_counter()
    yield (packed := not session.channel.is_local and pace.should_pack(nbytes))
    pace.note(packed, nbytes, time.perf_counter() - began)


def _divide(session: Session, memory: Located) -> tuple[list[Channel], tcp.Ranges]:
    nbytes = total_bytes(memory.spans)
    count = min(threads_for(nbytes), MAX_LANES)
    if (copies := threads_in_call.get()) > 1:  # more lanes than cores only slow one another
        count = min(count, -(-usable_threads() // copies))
    lanes = session.lanes(count)
    return lanes, [lane_range(nbytes, lane, len(lanes)) for lane in range(len(lanes))]


def _open(session: Session, request: Request, memory: Located) -> tuple[list[Channel], tcp.Ranges]:
    lanes, ranges = _divide(session, memory)
    for lane, channel in enumerate(lanes):
        channel.send(request(lane, len(lanes), False))
    for channel in lanes:
        channel.expect(Done)
    return lanes, ranges


def _run_apart(
    session: Session,
    request: Request,
    memory: Located,
    packed: bool,
    work: Callable[[Channel, Message, Located], None],
) -> None:
    """A lane that holds a staging buffer, on either side, must not wait for one that has none."""
    lanes, ranges = _divide(session, memory)
    unfinished = set(range(len(lanes)))
    errors: list[Exception] = []

    def stop_lanes() -> None:
        if unfinished:
            session.abort.control.stop()
            for channel in lanes:
                channel.interrupt()

    def run_lane(index: int) -> None:
        register_cancel_callback(stop_lanes)
        try:
            work(lanes[index], request(index, len(lanes), packed), memory.cut(*ranges[index]))
        except Exception as error:  # noqa: BLE001 - raised below
            errors.append(error)
            stop_lanes()
        else:
            unfinished.remove(index)

    run_concurrently(_start_lane_thread, [partial(run_lane, index) for index in range(len(lanes))])
    if errors:
        del errors[1:]  # they only result from stopping the lanes
        raise errors.pop()


def _start_lane_thread(target: Callable[[], None]) -> None:
    DaemonThread(target, "kvferry-lane").start()

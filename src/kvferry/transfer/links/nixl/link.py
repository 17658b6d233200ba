"""Whether this process can use NIXL, and the two sides of a transfer.

The side that has the bytes sends an `Exposure` for each part of the stream. The other reads that
part, and answers `Done`.
"""

import contextlib
import functools
import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kvferry.errors import LinkError, ProtocolError
from kvferry.kv.pairing import cut
from kvferry.kv.spans import Spans, lie_within, total_bytes
from kvferry.memory import staging
from kvferry.memory.parallel import Control
from kvferry.memory.sites import Located
from kvferry.native.interrupts import Mutex
from kvferry.settings import Settings
from kvferry.transfer.channel import Channel
from kvferry.transfer.links.nixl.lasting import Lasting, find
from kvferry.transfer.links.nixl.ports import NixlError
from kvferry.transfer.links.nixl.reading import Read, ReadingPort
from kvferry.transfer.links.nixl.ucx import LOOPBACK_CONFIG, UcxConfig, build_config_without_tcp
from kvferry.transfer.protocol import Done, Exposure, Message, Working, failure_of
from kvferry.transfer.wire_arrays import ints_from

_ANY_ADDRESS = np.array([[0, 1 << 62]], np.int64)
_START_RETRY_S = 60.0

_readers: dict[UcxConfig, ReadingPort] = {}
_start_failures: dict[UcxConfig, tuple[float, str]] = {}  # the time of the next try, and the error
_lock = Mutex()
_lasting_stages = functools.lru_cache(maxsize=2)(Lasting.of_arena)  # of the two staging pools


def _forget_in_child() -> None:
    while _readers:
        _, port = _readers.popitem()
        port.is_inherited()


os.register_at_fork(after_in_child=_forget_in_child)


@functools.cache
def rdma_devices() -> list[str]:
    """Those with a port that is up, if this process has device files to open them by."""
    states = Path("/sys/class/infiniband").glob("*/ports/*/state")
    active = {state.parents[2].name for state in states if "ACTIVE" in state.read_text()}
    return sorted(active) if any(Path("/dev/infiniband").glob("uverbs*")) else []


def obstacle(settings: Settings) -> str | None:
    """Why this side cannot use the link. Where it can, this starts NIXL."""
    if "nixl" not in settings.links:
        return "not among this side's links"
    if settings.tls:
        return "RDMA is not encrypted, and tls is set"
    if "tcp" in settings.links and not rdma_devices():
        return "this host has no RDMA device that is up"
    if "tcp" in settings.links and not settings.token:
        return "RDMA reaches beyond this host, so it needs KVFERRY_TOKEN"
    try:
        _get_reading_port(_get_ucx_config(settings))
    except NixlError as error:
        return str(error)
    return None


def _get_ucx_config(settings: Settings) -> UcxConfig:
    if not settings.token:
        return LOOPBACK_CONFIG
    config = build_config_without_tcp(has_rdma=bool(rdma_devices()))
    if config is None:
        raise NixlError(
            f"UCX_TLS={os.environ['UCX_TLS']} allows only UCX's tcp transport, which the token "
            "does not guard; add an RDMA transport, such as rc"
        )
    return config


def _get_reading_port(config: UcxConfig) -> ReadingPort:
    """Return this process's port for `config`. A failed start is retried after _START_RETRY_S."""
    with _lock:
        if config in _readers:
            return _readers[config]
        retry_at, reason = _start_failures.get(config, (0.0, ""))
        if time.monotonic() < retry_at:
            raise NixlError(reason)
        try:
            if not importlib.util.find_spec("nixl"):
                raise NixlError("NIXL is missing; install kvferry[nixl]")
            _readers[config] = ReadingPort(config)
        except NixlError as error:
            _start_failures[config] = time.monotonic() + _START_RETRY_S, str(error)
            raise
        return _readers[config]


def _usable_port(settings: Settings) -> ReadingPort:
    if reason := obstacle(settings):
        raise NixlError(reason)
    return _get_reading_port(_get_ucx_config(settings))


def prepare(settings: Settings, memory: Lasting) -> None:
    """Registers memory ahead of its first transfer, which reports any failure."""
    with contextlib.suppress(NixlError):
        _usable_port(settings).register(memory)
        memory.port(_get_ucx_config(settings))


@contextmanager
def _talking(channel: Channel, request: Message | None) -> Iterator[None]:
    """Sends any request. After a failure of NIXL both sides are in step, so tcp can take over."""
    if request:
        channel.send(request)
    try:
        yield
    except NixlError as error:
        failure = LinkError(f"{error}. Run `kvferry doctor` on both sides, or allow tcp.")
        if request:  # the peer answers with the same failure, unless it is gone
            channel.call(failure_of(failure), Done)
        raise failure from None


def _waiting(channel: Channel, control: Control, request: Message | None) -> Callable[[], None]:
    return control.check if request else lambda: channel.send(Working())


def send(
    settings: Settings,
    channel: Channel,
    source: Located,
    control: Control,
    request: Message | None = None,
) -> None:
    """The side that asks passes its `request`."""

    def expose(memory: Lasting, spans: Spans) -> None:
        _usable_port(settings)
        port = memory.port(_get_ucx_config(settings))
        channel.call(Exposure(port.name, port.metadata, memory.gpu, spans.tobytes()), Done)

    if found := find(source.spans):
        with _talking(channel, request):
            expose(*found)
        return
    pool = staging.sending
    with pool.borrow(_waiting(channel, control, request)) as stage, _talking(channel, request):
        stage.send(source, lambda half, _: expose(_lasting_stages(pool.arena), half), control)


def receive(
    settings: Settings,
    channel: Channel,
    target: Located,
    control: Control,
    request: Message | None = None,
) -> None:
    reader = _Reader(settings, channel, control, total_bytes(target.spans))
    if found := find(target.spans):
        with _talking(channel, request):
            reader.fill(*found)
        return
    pool = staging.receiving
    with pool.borrow(_waiting(channel, control, request)) as stage, _talking(channel, request):
        stage.receive(
            target, lambda half, _: reader.fill(_lasting_stages(pool.arena), half), control
        )


class _Reader:
    """Takes the stream in its own steps, whatever parts the peer exposes it in."""

    def __init__(self, settings: Settings, channel: Channel, control: Control, nbytes: int) -> None:
        self._settings, self._channel, self._control = settings, channel, control
        self._unexposed_bytes = nbytes
        self._part: tuple[Exposure, Spans] | None = None
        self._taken_bytes = 0  # of that part

    def fill(self, memory: Lasting, target: Spans) -> None:
        filled = 0
        while filled < total_bytes(target):
            exposure, source = self._part = self._part or self._next_part()
            start = self._taken_bytes
            nbytes = min(total_bytes(source) - start, total_bytes(target) - filled)
            sides = cut(source, start, start + nbytes), memory, cut(target, filled, filled + nbytes)
            _usable_port(self._settings).read(Read(exposure, *sides, self._channel, self._control))
            filled, self._taken_bytes = filled + nbytes, start + nbytes
            if self._taken_bytes == total_bytes(source):
                self._part, self._taken_bytes = None, 0
                self._channel.send(Done())

    def _next_part(self) -> tuple[Exposure, Spans]:
        exposure = self._channel.expect(Exposure)
        spans = ints_from(exposure.spans, columns=2)
        self._unexposed_bytes -= total_bytes(spans)
        # NIXL checks the addresses against what the peer has registered.
        if not len(spans) or self._unexposed_bytes < 0 or not lie_within(spans, _ANY_ADDRESS):
            raise ProtocolError("The peer described its memory wrongly.")
        return exposure, spans

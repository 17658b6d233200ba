"""The one port through which this process reads.

NIXL cannot cancel a read, and dropping the peer does not stop it. So reads go out in small windows
and are waited for. If one stalls, the port is destroyed, which stops them all.
"""

import contextlib
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kvferry.kv.pairing import LENGTH, SOURCE, TARGET, Copies, pair
from kvferry.kv.spans import Spans
from kvferry.memory.parallel import Control
from kvferry.settings import MIB
from kvferry.transfer.channel import Channel, timeout_error
from kvferry.transfer.links.nixl.lasting import Lasting
from kvferry.transfer.links.nixl.ports import NixlError, Port, library, listed
from kvferry.transfer.links.nixl.ucx import UcxConfig
from kvferry.transfer.protocol import Exposure, Working

MAX_REMOTES = 4096

_WINDOW_COPIES, _WINDOW_BYTES = 4096, 32 * MIB
_WINDOWS = 2  # in flight: enough to keep the wire busy, and all that a cancellation waits for
_SPIN_S, _PAUSE_S = 0.0005, 0.00005
_PULSE_S = 0.02
_LOST = "NIXL cannot reach the peer's memory, or has lost its connection"


class Read(NamedTuple):
    exposure: Exposure
    source: Spans
    memory: Lasting
    target: Spans
    channel: Channel  # to the owner, who waits for the end
    control: Control


class ReadingPort(Port):
    def __init__(self, ucx_config: UcxConfig) -> None:
        super().__init__(ucx_config)
        self._registered: dict[int, Any] = {}  # by the id of the memory
        self._remotes: dict[str, None] = {}  # the least recently used first
        self._reads: Counter[str] = Counter()
        self._requests: dict[object, int] = {}  # NIXL's handle of each that is in flight

    def register(self, memory: Lasting) -> None:
        with self._lock, memory.in_context():
            if id(memory) not in self._registered:
                self._registered[id(memory)] = self._register(memory.ranges, memory.gpu)
                weakref.finalize(memory, self._deregister, id(memory), memory.owner).atexit = False

    def _deregister(self, key: int, _memory: object) -> None:
        if not self.is_inherited():
            with self._lock, contextlib.suppress(NixlError):
                if registration := self._registered.pop(key, None):
                    with self._calling("deregister the memory"):
                        self._agent.deregisterMem(registration, [])

    def read(self, read: Read) -> None:
        """However it ends, nothing is written to the target afterwards."""
        flying: deque[object] = deque()
        sizes = {"longest": _WINDOW_BYTES, "rows": _WINDOW_COPIES, "nbytes": _WINDOW_BYTES}
        pulsed_at = time.monotonic()
        with read.memory.in_context(), self._connected(read):
            try:
                for copies in pair(read.source, read.target, **sizes):
                    read.control.check()
                    self._post(flying, read, copies)
                    if len(flying) == _WINDOWS:
                        self._await(flying, read)
                    if time.monotonic() - pulsed_at > _PULSE_S:
                        read.channel.send(Working())
                        pulsed_at = time.monotonic()
                while flying:
                    self._await(flying, read)
            finally:
                self._land(flying, read)

    @contextmanager
    def _connected(self, read: Read) -> Iterator[None]:
        name = read.exposure.name
        with self._calling("connect to the peer"):
            self.register(read.memory)
            if name not in self._remotes:
                self._make_room()
                if self._agent.loadRemoteMD(read.exposure.metadata) != name.encode():
                    raise NixlError("the peer sent another port's metadata")
            self._remotes.pop(name, None)
            self._remotes[name] = None
            self._reads[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._reads -= Counter([name])

    def _make_room(self) -> None:
        if len(self._remotes) >= MAX_REMOTES:
            oldest = next(name for name in self._remotes if not self._reads[name])
            del self._remotes[oldest]
            with contextlib.suppress(library().nixlNotFoundError):  # NIXL saw it die
                self._agent.invalidateRemoteMD(oldest)

    def _post(self, flying: deque[object], read: Read, copies: Copies) -> None:
        local, far = (
            listed(library().nixlXferDList, copies[:, side], copies[:, LENGTH], gpu)
            for side, gpu in ((TARGET, read.memory.gpu), (SOURCE, read.exposure.gpu))
        )
        with self._lock:
            if read.exposure.name not in self._remotes or id(read.memory) not in self._registered:
                raise NixlError(_LOST)
            with self._calling("read that memory"):
                flying.append(request := object())
                self._requests[request] = self._agent.createXferReq(
                    library().NIXL_READ, local, far, read.exposure.name, b"", []
                )
            self._step(request, read, lambda handle: self._agent.postXferReq(handle, b""))

    def _step(self, request: object, read: Read, call: Callable[[int], Any]) -> bool:
        """Whether the request is still in flight. When it raises, the request has stopped."""
        with self._lock:
            if request not in self._requests:
                raise NixlError(_LOST)
            try:
                return bool(call(self._requests[request]) == library().NIXL_IN_PROG)
            except (library().nixlRemoteDisconnectError, library().nixlNotFoundError):
                # UCX has ended everything on that connection, and NIXL has dropped the peer.
                self._remotes.pop(read.exposure.name, None)
                self._release(request)
                failure = _LOST
            except Exception as error:  # noqa: BLE001 - its errors share no base class
                failure = f"NIXL failed to read: {error}"
                self._destroy()
            raise NixlError(failure)

    def _await(self, flying: deque[object], read: Read) -> None:
        began, timeout_s = time.monotonic(), read.channel.timeout_s
        while self._step(flying[0], read, lambda handle: self._agent.getXferStatus(handle)):
            waited_s = time.monotonic() - began
            if waited_s > timeout_s:
                self._destroy()
                raise timeout_error(f"RDMA from {read.channel.label}", timeout_s)
            if waited_s > _SPIN_S:
                time.sleep(_PAUSE_S)
        self._release(flying.popleft())

    def _land(self, flying: deque[object], read: Read) -> None:
        """After a failure, waits for what is still in flight."""
        while flying:
            try:
                self._await(flying, read)
            except (NixlError, OSError):
                flying.popleft()
            except BaseException:  # Ctrl-C
                self._destroy()
                raise

    def _release(self, request: object) -> None:
        with self._lock:
            if (handle := self._requests.pop(request, None)) is not None:
                self._agent.releaseXferReq(handle)

    def _destroy(self) -> None:
        """Stops every read. The next one starts the port again."""
        with self._lock:
            for request in list(self._requests):
                with contextlib.suppress(Exception):
                    self._release(request)
            self._agent = None
            self._registered.clear()
            self._remotes.clear()

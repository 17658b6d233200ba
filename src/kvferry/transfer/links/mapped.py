"""The `shm` and `cuda-ipc` links: the peer's memory is mapped here, so a transfer is one copy."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from kvferry.errors import DeviceError, LinkError, PeerError, ProtocolError
from kvferry.kv.pairing import split
from kvferry.kv.spans import Spans, lie_within
from kvferry.memory.arena import Mapping, map_received
from kvferry.native.jit import Ints
from kvferry.transfer.channel import Channel
from kvferry.transfer.protocol import MAX_ARENAS, Done, Export, Exported, Map

if TYPE_CHECKING:
    from kvferry.memory.gpu.device import Gpu


class Mapped(Protocol):
    address: int
    nbytes: int


class View(NamedTuple):
    """Where a peer's planes appear in this process."""

    bases: Ints
    bounds: Ints  # the (start, stop) of each mapping, sorted
    mappings: Sequence[Mapped]  # keeps them mapped

    def spans(self, locate: Callable[[Ints], Spans]) -> Spans:
        """The peer's numbers become pointers only here, and only inside its own arenas."""
        spans = locate(self.bases)
        if len(self.bounds) > 1:  # CUDA may map two side by side
            spans = split(spans, self.bounds.ravel())
        if not lie_within(spans, self.bounds):
            raise ProtocolError("The peer described memory outside its own arena.")
        return spans

    def arenas(self) -> list[Mapping]:
        return [each for each in self.mappings if isinstance(each, Mapping)]


class MappedArenas:
    """The arenas and GPU allocations of one peer, each mapped on first use.

    A `way` is the GPU to open an allocation on, or whether an arena is to be writable.
    """

    def __init__(self) -> None:
        self._mappings: dict[tuple[bytes, Gpu | bool], Mapped | str] = {}  # or why CUDA refused

    def ids(self) -> list[bytes]:
        return [arena for arena, _ in list(self._mappings)]

    def forget(self, arenas: Sequence[bytes]) -> None:
        """Each is unmapped when the last transfer that views it ends."""
        freed = set(arenas)
        for key in [key for key in list(self._mappings) if key[0] in freed]:
            self._mappings.pop(key, None)

    def view(
        self, channel: Channel, arenas: Sequence[bytes], offsets: Sequence[int], way: "Gpu | bool"
    ) -> View:
        """Raises LinkError with the reason if an arena cannot be mapped."""
        mappings = {arena: self._map(channel, arena, way) for arena in dict.fromkeys(arenas)}
        bases = [mappings[arena].address + at for arena, at in zip(arenas, offsets, strict=False)]
        bounds = sorted((each.address, each.address + each.nbytes) for each in mappings.values())
        return View(np.array(bases, np.int64), np.array(bounds, np.int64), [*mappings.values()])

    def _map(self, channel: Channel, arena: bytes, way: "Gpu | bool") -> Mapped:
        mapping = self._mappings.get((arena, way)) or self._open(channel, arena, way)
        if isinstance(mapping, str):
            raise LinkError(f"it cannot be mapped: {mapping}")
        return mapping

    def _open(self, channel: Channel, arena: bytes, way: "Gpu | bool") -> Mapped | str:
        mapping: Mapped | str
        if len(self._mappings) >= MAX_ARENAS:
            raise LinkError(f"{MAX_ARENAS} of the peer's arenas are mapped already")
        try:
            if isinstance(way, bool):
                mapping = _map_arena(channel, arena, way)
            else:
                mapping = way.open_allocation(arena, channel.call(Export(arena), Exported).handle)
        except PeerError:
            raise
        except OSError as error:
            return str(error)
        except DeviceError as error:
            mapping = str(error)
        return self._mappings.setdefault((arena, way), mapping)


def _map_arena(channel: Channel, arena: bytes, writable: bool) -> Mapping:
    fds: list[int] = []
    try:
        channel.call(Map(arena), Done, fds=fds)
        if not fds:
            raise LinkError("this process is out of file descriptors")
        return map_received(fds[0], writable=writable)
    finally:
        for fd in fds:
            os.close(fd)

"""What makes a store a node: its card and the clears it has applied, kept beside its disk tier."""

import logging
import os
import socket
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec
from blake3 import blake3

from kvferry.cluster.clears import Clears
from kvferry.cluster.messages import Card, Mark, Meet, Met
from kvferry.errors import DiskError, ProtocolError, TransferCancelledError
from kvferry.store.clock import US_PER_S, microseconds
from kvferry.store.messages import Commit, Flags, Whereabouts
from kvferry.store.server import StoreServer
from kvferry.store.tiers import Pulse
from kvferry.telemetry.notices import Notices
from kvferry.transfer.protocol import Id, Message, Working
from kvferry.transfer.server import Connection, Handler

_FILE = "kvferry-format-1.node"  # a name that the disk tier takes for its own

logger = logging.getLogger(__name__)


class _Saved(msgspec.Struct):
    id: Id
    cluster: str
    marks: tuple[Mark, ...]


class Standing:
    """Thread-safe."""

    def __init__(self, server: StoreServer, cluster: str, address: str) -> None:
        self._tiers, self._cluster = server.tiers, cluster
        disk = server.settings.disk
        self._path = Path(disk).expanduser().absolute() / _FILE if disk else None
        # With a disk the id goes with the entries, to whatever address the node has next.
        named = blake3(f"{socket.gethostname()} {address}".encode()).digest(16)
        saved = self._load() or _Saved(os.urandom(16) if disk else named, cluster, ())
        tiers = server.tiers.status()
        capacity_bytes = max(tiers[name]["budget_bytes"] for name in tiers.keys() - {"bucket"})
        self.card = Card(saved.id, capacity_bytes, server.settings.replicas)
        self.clears = Clears(cluster, saved.marks if saved.cluster == cluster else ())
        self._origin, self._clock = os.urandom(16), server.memory.clock
        self._lock = threading.Lock()
        self._is_saved = False
        self._notices = Notices(logger)
        self._save(self.clears)

    def apply(self, marks: Iterable[Mark], pulse: Pulse = lambda: None) -> int:
        """Clears what those marks newly call for, and counts the entries."""
        if not (news := [*filter(self.clears.is_news, marks)]):
            if self._path and not self._is_saved:
                with self._lock:
                    self._save(self.clears)
            return 0
        with self._lock:
            fresh = sorted(filter(self.clears.is_news, news), key=lambda mark: mark.serial)
            latest = {mark.namespace: mark for mark in fresh}
            removed = sum(self._clear(mark, pulse) for mark in latest.values())
            self._save(clears := self.clears.merged(news))
            self.clears = clears  # last: from here on, clients trust the answers and put again
        return removed

    def _clear(self, mark: Mark, pulse: Pulse) -> int:
        try:
            return self._tiers.clear(mark.namespace, pulse, mark.serial / US_PER_S)
        except DiskError as error:
            logger.warning("%s", error)
            self._path = None  # so that the next start clears again
            return 0

    def handlers(self, plain: dict[type, Handler]) -> dict[type, Handler]:
        def whereabouts(connection: Connection, request: Whereabouts) -> Flags:
            stamp = self.clears.stamp  # first, so that it is never newer than the answer
            reply = plain[Whereabouts](connection, request)
            assert isinstance(reply, Flags)
            return Flags(reply.flags, stamp)

        def commit(connection: Connection, request: Commit) -> Message | None:
            if not request.stamp:
                return plain[Commit](connection, request)
            with self._lock:
                if request.stamp != self.clears.stamp:
                    raise TransferCancelledError("These copies are older than a clear.")
                return plain[Commit](connection, request)

        return plain | {Whereabouts: whereabouts, Commit: commit, Meet: self._meet}

    def _meet(self, connection: Connection, request: Meet) -> Met:
        if request.cluster != self._cluster:
            raise ProtocolError("This node is of another cluster.")
        removed = self.apply(request.marks, lambda: connection.channel.send(Working()))
        # As a time, it lets a node that hears of a clear late spare what the bucket got since.
        serial = microseconds(self._clock.tick_s())
        return Met(self.card, self.clears.marks, removed, self._origin, serial)

    def _load(self) -> _Saved | None:
        """Without it, a node applies every clear that it hears of, which can only cost hits."""
        if not self._path:
            return None
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=_Saved)
        except FileNotFoundError:
            return None
        except OSError as error:  # it may be transient, and a new id would replace the saved one
            raise DiskError(
                f"Cannot read {self._path}: {error.strerror}. Start the node again, or delete "
                "that file to join as a new node."
            ) from None
        except ValueError as error:
            logger.warning("Joining as a new node, as %s cannot be read: %s", self._path, error)
            return None

    def _save(self, clears: Clears) -> None:
        """After a failure, each `apply` tries again, or a restart would repeat those clears."""
        if not (path := self._path):
            return
        draft = path.with_name(f"{_FILE}.new")
        saved = _Saved(self.card.id, self._cluster, clears.marks)
        try:
            with draft.open("wb") as file:
                file.write(msgspec.msgpack.encode(saved))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            self._is_saved = False
            self._notices.warn(f"A restart will cost hits until {path} can be written: {error}")
        else:
            self._is_saved = True

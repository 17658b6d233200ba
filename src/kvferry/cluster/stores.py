"""The `Store` through which a client copies with each node, and what has not been flushed there."""

from typing import NamedTuple

from kvferry.cluster.node import Node
from kvferry.native.interrupts import Mutex
from kvferry.settings import Settings
from kvferry.store.client import Store
from kvferry.transfer.address import Address


class Unflushed(NamedTuple):
    """The puts to one node that no successful flush has covered."""

    address: Address
    through: tuple[Node, Store] | None  # None if it has left
    replicas: int  # the fewest of any put there
    is_excused: bool = False  # a flush still tries the node, and succeeds without it


class NodeStores:
    """Thread-safe. It goes by address, since a node that is listed again is a new `Node`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, Mutex()
        self._stores: dict[Address, tuple[Node, Store]] = {}
        # Each put replaces its node's record, so identity shows whether a put followed a flush.
        self._unflushed: dict[Address, Unflushed] = {}
        self._lost: dict[Address, Unflushed] = {}
        self._reported: list[Unflushed] = []

    def of(self, node: Node) -> Store:
        with self._lock:
            known, store = self._stores.get(node.address, (None, None))
            if store is None or (known is not node and known and known.fault):
                self._drop_those_that_left(node.address)
                store = Store(node.address, self._settings)
            self._stores[node.address] = node, store
            return store

    def note_put(self, node: Node, store: Store, replicas: int) -> None:
        with self._lock:
            if self._reported:
                self._excuse_reported()
            current = self._stores.get(node.address)
            if current and current[1] is store:
                _add_record(self._unflushed, Unflushed(node.address, current, replicas))
            else:
                _add_record(self._lost, Unflushed(node.address, None, replicas))

    def list_unflushed(self) -> list[Unflushed]:
        with self._lock:
            return [*self._unflushed.values(), *self._lost.values()]

    def forget_unflushed(self, records: list[Unflushed]) -> None:
        """Removes `records`, except those of nodes that have had a put since they were listed."""
        with self._lock:
            for record in records:
                table = self._unflushed if record.through else self._lost
                if table.get(record.address) is record:
                    del table[record.address]
            self._reported = []

    def excuse_at_next_put(self, records: list[Unflushed]) -> None:
        """For losses that a flush has raised. Until that put, another flush raises them too."""
        with self._lock:
            self._reported = records

    def close(self) -> None:
        for _, store in list(self._stores.values()):
            store.close()

    def _excuse_reported(self) -> None:
        for record in self._reported:
            if self._unflushed.get(record.address) is record:
                self._unflushed[record.address] = record._replace(is_excused=True)
        self.forget_unflushed(self._reported)  # those of nodes that have left

    def _drop_those_that_left(self, replaced: Address) -> None:
        """A dropped store closes itself once no call is using it."""
        for address, (node, _) in list(self._stores.items()):
            if node.is_closed or address == replaced:
                record = self._unflushed.pop(address, None)
                if record and not record.is_excused:
                    _add_record(self._lost, Unflushed(address, None, record.replicas))
                    if any(record is reported for reported in self._reported):
                        self._reported.append(self._lost[address])
                del self._stores[address]


def _add_record(table: dict[Address, Unflushed], record: Unflushed) -> None:
    earlier = table.get(record.address)
    if earlier and earlier.replicas < record.replicas:
        record = record._replace(replicas=earlier.replicas)
    table[record.address] = record

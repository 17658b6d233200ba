"""A cluster's client, which stands wherever a `Store` does."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from kvferry.cluster import admin
from kvferry.cluster.address import ClusterAddress
from kvferry.cluster.copying import Copier
from kvferry.cluster.node import Node
from kvferry.cluster.roster import Roster
from kvferry.cluster.survey import Survey
from kvferry.cluster.together import together
from kvferry.errors import PeerError, SettingsError
from kvferry.memory.rows import Rows
from kvferry.native.jit import Bytes
from kvferry.settings import Settings
from kvferry.store.admin import default_address
from kvferry.store.client import KeyList, Store
from kvferry.store.messages import Delete, Flags, Keys, Lookup, Tally, pack_keys
from kvferry.transfer.address import Address, parse_address
from kvferry.transfer.protocol import Done


class Cluster(Store):
    """docs/cluster.md says where it differs from one store. With no node up, calls raise."""

    def __init__(self, address: ClusterAddress, settings: Settings) -> None:
        self._copiers: dict[int, Copier] = {}  # by process id
        super().__init__(
            address.service or address.servers[0], settings, partial(_close, self._copiers)
        )
        self.address, self._cluster = str(address), address
        self._own = _own_store(settings)
        self._reported: tuple[bytes, Node] | None = None
        self._copier()  # the list of nodes is then there before the first request

    def put_packed(
        self,
        keys: Keys,
        rows: Rows,
        confirm: Callable[[], bool] | None = None,
        after: Keys | None = None,
        stamp: bytes = b"",
    ) -> list[bool]:
        stored = self._copier().put(keys, rows, confirm, after)
        self._note_link()
        return stored

    def get_packed(self, request: Lookup, rows: Rows | None) -> list[Any]:
        answers = self._copier().get(request, rows)
        self._note_link()
        return answers

    def ages_packed(self, keys: Keys) -> list[float | None]:
        return self._copier().ages(keys)

    def contains(self, keys: KeyList, *, refresh: bool = False) -> list[bool]:
        return self._survey(keys, refresh).flags()

    def whereabouts(self, keys: KeyList, *, refresh: bool = False, prefetch: bool = True) -> Bytes:
        return self._survey(keys, refresh, prefetch).whereabouts()

    def report(self, tally: Tally) -> None:
        """Only the node that may have counted a tally can be sent it again."""
        view = self._survey([]).view
        node = view.nodes[view.witnesses[0] if view.first_tier is None else view.first_tier]
        if (latest := self._reported) and latest[0] == tally.id:
            latest[1].ask(tally, Done)
            return
        self._reported = tally.id, node
        if not node.ask(tally, Done):
            raise PeerError(str(node.fault))

    def delete(self, keys: KeyList) -> list[bool]:
        """From every node, since first tiers and former owners have copies too.

        If a listed node is away, it deletes from the others and then raises PeerError.
        """
        request, roster = Delete(pack_keys(self._namespace, keys)), self._copier().roster
        was_there = self._copier().surveyor.survey(request.keys).flags()
        nodes = roster.nodes()
        replies = together(roster.workers, [partial(node.ask, request, Flags) for node in nodes])
        if away := [node for node, reply in zip(nodes, replies, strict=True) if not reply]:
            raise PeerError(
                f"The keys were deleted except at {', '.join(str(n.address) for n in away)}, "
                "which may bring them back. Delete them again once it answers, or use clear."
            )
        return was_there

    def flush(self) -> None:
        """Returns when all that this client put is durable on at least one node that answers."""
        self._copier().flush()

    def clear(self) -> int:
        """It counts each copy. A node that is away is cleared when it returns."""
        return admin.clear(self._copier().roster, self._namespace)

    def status(self) -> dict[str, Any]:
        return admin.status(self._copier().roster)

    def _survey(self, keys: KeyList, refresh: bool = False, prefetch: bool = True) -> Survey:
        return self._copier().surveyor.survey(pack_keys(self._namespace, keys), refresh, prefetch)

    def _note_link(self) -> None:
        if last := self._copier().latest:
            self.link, self.link_reason = last.link, last.link_reason
            self.fell_back = last.fell_back

    def _copier(self) -> Copier:
        self._require_open()
        if not (copier := self._copiers.get(pid := os.getpid())):
            parents = [each.roster for each in self._copiers.values()]
            fresh = Copier(Roster(self._cluster, self.settings, self._own, *parents[-1:]))
            if (copier := self._copiers.setdefault(pid, fresh)) is not fresh:
                fresh.close()
        return copier


def _own_store(settings: Settings) -> Address | None:
    if settings.first_tier is not None:
        is_off = settings.first_tier.strip().lower() in ("", "off")
        return None if is_off else parse_address(settings.first_tier)
    try:
        return default_address()
    except SettingsError:  # its folder is not safe, and a first tier is not needed
        return None


def _close(copiers: dict[int, Copier]) -> None:
    if copier := copiers.pop(os.getpid(), None):
        copier.close()

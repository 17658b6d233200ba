"""A cluster's nodes as one process knows them. Only its own threads read the registry or probe."""

import contextlib
import logging
import random
import time
from collections.abc import Iterable, Sequence
from functools import partial

from kvferry.cluster.address import ClusterAddress
from kvferry.cluster.clears import Clears
from kvferry.cluster.messages import Card, Mark, Meet, Met
from kvferry.cluster.node import UNASKED, Node
from kvferry.cluster.registry import Listing, open_registry
from kvferry.cluster.together import MAX_THREADS, together
from kvferry.errors import AuthError, KVFerryError, PeerError
from kvferry.native.interrupts import DaemonThread, Latch, Mutex
from kvferry.settings import Settings
from kvferry.telemetry.notices import Notices
from kvferry.transfer.address import Address
from kvferry.transfer.channel import allow_more_files
from kvferry.transfer.workers import Workers

POLL_S, PROBE_S = 1.0, 0.5
# A registry that has lost its state lists the nodes again one by one, so none is dropped at once.
LINGER_S = 10.0
WITNESSES = 3
_FEW_NODES = 16  # their connections fit the usual limit on open files

logger = logging.getLogger(__name__)


class View:
    """The nodes that answer, in the order of their ids. It never changes."""

    def __init__(self, nodes: Iterable[Node], own: Node | None, replicas: int) -> None:
        by_id = {node.card.id: (node, node.card) for node in nodes if node.card and not node.fault}
        own_id = own.card.id if own and own.card and not own.fault else None
        if own and own_id in by_id:
            by_id[own_id] = own, by_id[own_id][1]
        ids = sorted(by_id)
        self.nodes: list[Node] = [by_id[each][0] for each in ids]
        self.cards: list[Card] = [by_id[each][1] for each in ids]
        self.first_tier = ids.index(own_id) if own_id in by_id else None
        self.replicas = min(replicas, len(ids))
        self.witnesses = random.SystemRandom().sample(range(len(ids)), min(WITNESSES, len(ids)))


class Roster:
    """Thread-safe. `own` is where this host's node may listen, to be used as a first tier.

    After a fork it starts from what `parent` knew, as the registry may be down.
    """

    def __init__(
        self,
        address: ClusterAddress,
        settings: Settings,
        own: Address | None = None,
        parent: "Roster | None" = None,
    ) -> None:
        self.address, self.settings = address, settings
        self.registry = open_registry(address, settings.timeout_s)
        self.clears: Clears = parent.clears if parent else Clears(address.name)
        self.workers = Workers(MAX_THREADS)  # for short requests
        self.trouble = ""  # with the registry
        # Probes come often enough to keep every thread that a burst once needed from idling out.
        self._probers = Workers(MAX_THREADS, idle_s=0)
        self._nodes: dict[Address, Node] = {}
        self._unlisted_at: dict[Address, float] = {}
        self._probing: set[Node] = set()
        self._own = own and self._new_node(own, None)
        self._view: View | None = None
        self._lock, self._notices = Mutex(), Notices(logger)
        self._has_listed, self._closing = Latch(), Latch()
        if parent:
            self._adopt(Listing({at: node.card for at, node in parent._nodes.items()}))
        # Two threads, so that a frozen registry does not keep a node from rejoining.
        try:
            for target in self._poll, self._probe:
                DaemonThread(target, "kvferry-roster").start()
        except BaseException:
            self.close()
            raise

    def nodes(self) -> list[Node]:
        """All that are listed, whether they answer or not."""
        self._has_listed.wait()
        return list(self._nodes.values())

    def view(self) -> View:
        """Raises if no node answers. Only the first call waits, for the list."""
        if not (view := self._view):
            self._has_listed.wait()
            with self._lock:
                nodes = list(self._nodes.values())
                replicas = max((node.card.replicas for node in nodes if node.card), default=1)
                view = self._view = View(nodes, self._own, replicas)
        if not view.nodes:
            raise self.why_empty()
        return view

    def why_empty(self) -> PeerError:
        faults = [node.fault for node in self.nodes() if node.fault]
        if not faults:
            return PeerError(
                self.trouble or f"{self.address} has no nodes. Start `kvferry serve --cluster`."
            )
        # Never a timeout, after which callers pause: asking again costs nothing.
        kind = AuthError if isinstance(faults[0], AuthError) else PeerError
        return kind(f"No node of {self.address} answers. {faults[0]}")

    def learn(self, marks: Iterable[Mark]) -> None:
        with self._lock:
            self.clears = self.clears.merged(marks)

    def meet(self, nodes: Sequence[Node]) -> list[Met]:
        """Has them apply the clears that this process knows of, and learns theirs."""
        request = Meet(self.address.name, self.clears.marks)
        replies = together(self.workers, [partial(node.ask, request, Met) for node in nodes])
        answers = [met for met in replies if met]
        for met in answers:
            self.learn(met.marks)
        return answers

    def close(self) -> None:
        self._closing.set()
        for node in filter(None, [*self._nodes.values(), self._own]):
            node.close()
        self.workers.close()

    def _new_node(self, address: Address, card: Card | None) -> Node:
        node = Node(address, self.address.name, self.settings, self._changed)
        node.card, node.fault = card, None if card else UNASKED
        return node

    def _changed(self, node: Node) -> None:
        with self._lock:
            self._view = None
        if self._closing.is_set or not (fault := node.fault):
            self._notices.reset()
            return
        if node is not self._own or self.settings.first_tier:
            self._notices.warn(f"Going on without the node at {node.address}. {fault}")
        # This host's node is known by two addresses, and must not cost a wait at each.
        if node is self._own and node.card:
            for twin in list(self._nodes.values()):
                if twin.card and twin.card.id == node.card.id:
                    twin.fail(fault)

    def _poll(self) -> None:
        with contextlib.closing(self.registry):
            while not self._closing.is_set:
                try:
                    self._adopt(self.registry.read())
                    self.trouble = ""
                except KVFerryError as error:
                    self.trouble = str(error)
                    if self._nodes:
                        self._notices.warn(f"Going on with the nodes that are known. {error}")
                except Exception as error:  # noqa: BLE001 - the known nodes still serve
                    self._notices.crash("Reading the list of nodes", error)
                self._has_listed.set()
                for node in filter(None, [*self._nodes.values(), self._own]):
                    node.prune()
                self._closing.wait(POLL_S)
        self._has_listed.set()
        for node in self._nodes.values():
            node.close()

    def _adopt(self, listing: Listing) -> None:
        self.learn(listing.marks)
        if not listing.nodes:
            return
        is_first, now, nodes = not self._has_listed.is_set, time.monotonic(), dict(self._nodes)
        self._unlisted_at = {
            address: self._unlisted_at.get(address, now)
            for address in nodes.keys() - listing.nodes.keys()
        }
        for address, since in self._unlisted_at.items():
            if nodes[address].fault or now > since + LINGER_S:
                nodes.pop(address).close()
        for address in listing.nodes.keys() - nodes.keys():
            # A newcomer is probed first, so that one which cannot be reached costs no request.
            nodes[address] = self._new_node(address, listing.nodes[address] if is_first else None)
        if nodes != self._nodes:
            if len(nodes) > _FEW_NODES:
                allow_more_files()
            with self._lock:
                self._nodes, self._view = nodes, None
        if is_first:
            together(self._probers, [partial(self._probe_one, node) for node in self._down()])
            self._has_listed.set()

    def _down(self) -> list[Node]:
        return [node for node in (*self._nodes.values(), self._own) if node and node.fault]

    def _probe(self) -> None:
        self._has_listed.wait()
        while not self._closing.wait(PROBE_S):
            for node in set(self._down()) - self._probing.copy():
                self._probing.add(node)
                with contextlib.suppress(RuntimeError):  # no thread could start, as at exit
                    self._probers.submit(partial(self._probe_one, node))
                    continue
                self._probing.discard(node)
        self._probers.close()

    def _probe_one(self, node: Node) -> None:
        try:
            with contextlib.suppress(KVFerryError):
                node.probe()
        except Exception as error:  # noqa: BLE001 - the next probe may succeed
            self._notices.crash("Probing a node", error)
        self._probing.discard(node)

"""Running a store as a node: it catches up on clears, serves, and keeps itself listed."""

import contextlib
import logging
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from kvferry.cluster.address import ClusterAddress, parse_cluster
from kvferry.cluster.messages import Card, Mark, Meet, Met
from kvferry.cluster.node import Node
from kvferry.cluster.placement import Placement
from kvferry.cluster.registry import open_registry
from kvferry.cluster.roster import WITNESSES
from kvferry.cluster.standing import Standing
from kvferry.cluster.together import together
from kvferry.errors import AddressInUseError, KVFerryError, PeerError, SettingsError
from kvferry.settings import Settings
from kvferry.store.admin import default_address
from kvferry.store.masks import Mask
from kvferry.store.messages import Keys
from kvferry.store.server import StoreServer
from kvferry.telemetry.notices import Notices
from kvferry.transfer.address import Address, TcpAddress, UnixAddress
from kvferry.transfer.server import Handler
from kvferry.transfer.workers import Workers

DEFAULT_PORT = 7470
RENEW_S = 2.0
_ASKED_AT_START = 8

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def serve_as_node(addresses: Sequence[Address], settings: Settings) -> Iterator[StoreServer]:
    """Unless told otherwise, it listens on every interface and where this user's clients look."""
    assert settings.cluster
    cluster = parse_cluster(settings.cluster)
    port = cluster.service.port if cluster.service else DEFAULT_PORT
    addresses = list(addresses) or [TcpAddress("0.0.0.0", port)]
    ports = [address.port for address in addresses if isinstance(address, TcpAddress)]
    if not ports or (cluster.service and port not in ports):
        raise SettingsError(f"Other hosts could not reach this node. Add --listen tcp://IP:{port}.")
    with contextlib.closing(_Member(cluster, settings)) as member:
        server = None
        if not any(isinstance(address, UnixAddress) for address in addresses):
            with contextlib.suppress(AddressInUseError):  # this host has a store already
                own = default_address(create_folder=True)
                server = StoreServer([*addresses, own], settings, member.attach)
        with server or StoreServer(addresses, settings, member.attach) as server, member.listed():
            yield server


class _Member:
    def __init__(self, cluster: ClusterAddress, settings: Settings) -> None:
        self._cluster, self._settings = cluster, settings
        self._registry = open_registry(cluster, settings.timeout_s)
        self._workers, self._notices = Workers(_ASKED_AT_START), Notices(logger)
        self._known: dict[Address, Card | None] = {}
        self._ranking: tuple[object, Placement] | None = None  # and the `_known` that it is for
        # Before it listens, so that nodes which start together do not wait for one another.
        self._missed = self._hear(_ASKED_AT_START)

    def attach(self, server: StoreServer, handlers: dict[type, Handler]) -> dict[type, Handler]:
        self._address = next(each for each in server.addresses if each.startswith("tcp:"))
        self._standing = Standing(server, self._cluster.name, self._address)
        self._standing.apply(self._missed)
        server.tiers.share_work(self._ranks_first)
        return self._standing.handlers(handlers)

    def _ranks_first(self, keys: Keys) -> Mask:
        """Among the nodes that this one knows. To be wrong costs only a delay or a second copy."""
        known, own = self._known, self._standing.card
        if not (ranking := self._ranking) or ranking[0] is not known:
            others = [card for card in known.values() if card and card.id != own.id]
            ranking = self._ranking = known, Placement([own, *others], 1)
        return np.asarray(ranking[1].place(keys).owners[:, 0] == 0)

    @contextlib.contextmanager
    def listed(self) -> Iterator[None]:
        leaving = threading.Event()
        self._enrol()
        # Apart, so that waiting for a frozen node cannot make this one's lease run out.
        threads = [
            threading.Thread(
                target=self._repeat, args=(work, leaving), name="kvferry-member", daemon=True
            )
            for work in (self._enrol, partial(self._catch_up, leaving))
        ]
        try:
            for thread in threads:
                thread.start()
            yield
        finally:
            leaving.set()
            if threads[0].is_alive():
                threads[0].join()
            with contextlib.suppress(PeerError):  # the lease runs out by itself
                self._registry.withdraw()

    def close(self) -> None:
        self._registry.close()

    def _repeat(self, work: Callable[[], None], leaving: threading.Event) -> None:
        while not leaving.wait(RENEW_S):
            try:
                work()
            except Exception as error:  # noqa: BLE001 - the node still serves, and tries again
                self._notices.crash("Keeping in touch with the cluster", error)

    def _enrol(self) -> None:
        try:
            self._registry.enrol(self._address, self._standing.card)
        except PeerError as error:
            self._notices.warn(f"Only clients that know this node will use it. {error}")

    def _catch_up(self, leaving: threading.Event) -> None:
        """For the sake of the fronts and of direct clients. A cluster's clients bring the marks."""
        marks = self._hear(WITNESSES)
        if not leaving.is_set():
            self._standing.apply(marks)

    def _hear(self, nodes: int) -> list[Mark]:
        """The clears that the registry and that many nodes know of."""
        marks: list[Mark] = []
        known = dict(self._known)
        with contextlib.suppress(PeerError):
            listing = self._registry.read()
            marks = [*listing.marks]
            known = {at: card or known.get(at) for at, card in listing.nodes.items()} or known
        chosen = random.sample([*known], min(nodes, len(known)))
        answers = together(self._workers, [partial(self._ask, at) for at in chosen])
        for at, met in zip(chosen, answers, strict=True):
            if met:
                marks, known[at] = [*marks, *met.marks], met.card
        self._known = known
        return marks

    def _ask(self, address: Address) -> Met | None:
        node = Node(address, self._cluster.name, self._settings)
        with contextlib.closing(node), contextlib.suppress(KVFerryError):
            return node.ask(Meet(self._cluster.name), Met)
        return None

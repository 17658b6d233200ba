"""Where the list of a cluster's nodes comes from."""

import importlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from kvferry.cluster.address import ClusterAddress
from kvferry.cluster.messages import Card, Mark
from kvferry.errors import SettingsError
from kvferry.transfer.address import Address


class Listing(NamedTuple):
    nodes: dict[Address, Card | None]  # without a card, the node itself has to be asked
    marks: tuple[Mark, ...] = ()


class Registry(ABC):
    """Methods raise PeerError. DNS can only be read, so the others do nothing by default."""

    @abstractmethod
    def read(self) -> Listing: ...

    def enrol(self, address: str, card: Card) -> None:  # noqa: B027
        """Lists a node, for as long as this is called again every few seconds."""

    def withdraw(self) -> None:  # noqa: B027
        """Undoes `enrol` at once."""

    def record(self, mark: Mark) -> None:  # noqa: B027
        """Keeps a clear for the nodes that will find no other to tell them."""

    def close(self) -> None:  # noqa: B027
        pass


def open_registry(address: ClusterAddress, timeout_s: float) -> Registry:
    try:
        module = importlib.import_module(f"kvferry.cluster.{'dns' if address.service else 'etcd'}")
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"A cluster needs the package {error.name}. Install kvferry with the extra `cluster`."
        ) from None
    registry: Registry = module.Source(address, timeout_s)
    return registry

"""Choosing a store: the one that was named, else this user's, else one inside this process."""

import contextlib
import logging
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from kvferry.errors import AddressInUseError, PeerError, PeerTimeoutError, SettingsError
from kvferry.native.interrupts import Mutex
from kvferry.settings import AGENT_SETTINGS, LINKS, STORE_SETTINGS, Settings, format_size
from kvferry.store.admin import status, store_address
from kvferry.store.client import Store
from kvferry.transfer.address import Address, parse_address
from kvferry.transfer.listener import private_address

if TYPE_CHECKING:
    from kvferry.store.server import StoreServer

logger = logging.getLogger(__name__)


def open_store(settings: Settings, embed_at: Address | None = None) -> Store:
    """Return a client of the named store, which need not be up, else find or embed a store.

    Processes that pass the same `embed_at` share the store that the first of them embeds, so
    they must pass the same settings. A store that is found must match the explicit ones.
    """
    if settings.store is not None:
        return Store(store_address(settings), settings)
    if _is_running(settings):
        store = Store(store_address(settings), settings)
    else:
        address = embed_at or private_address()
        try:
            store = _embedded.new_client(settings, address)
        except AddressInUseError:
            return Store(address, settings)
    # An engine's agent applies lease_s even if its store cannot.
    return require_store_settings(store, STORE_SETTINGS - AGENT_SETTINGS)


def require_store_settings(store: Store, names: Collection[str]) -> Store:
    """Return `store` if it has each setting in `names` that its client set explicitly.

    Otherwise close the client and raise SettingsError: a running store cannot be reconfigured.
    """
    requested = store.settings.get_explicit(names)
    if not requested:
        return store
    with contextlib.ExitStack() as undo:
        undo.enter_context(store)
        actual = _embedded.get_settings(store.address)
        if actual is None:
            actual = _query_settings(store)
            cause = f"the store at {store.address} is already running"
            remedy = "Configure that store with `kvferry serve`"
        else:
            cause = "this process already embeds a store with other settings"
            remedy = "Close that store's clients first"
        ignored = [name for name, value in requested.items() if actual.get(name) != value]
        if ignored:
            values = ", ".join(f"{name}={requested[name]!r}" for name in ignored)
            raise SettingsError(
                f"Cannot apply {values}, because {cause}. {remedy}, or remove the setting. "
                "To configure only a store that has to be embedded, use KVFERRY_* variables."
            )
        undo.pop_all()
    return store


def _query_settings(store: Store) -> dict[str, object]:
    """Return the settings that the store's status reveals, or none if it does not answer."""
    try:
        report = store.status()
    except PeerError:
        return {}
    return {
        "memory": report["tiers"]["memory"]["budget_bytes"],
        "quotas": {name: quota["budget_bytes"] for name, quota in report["quotas"].items()},
    }


def _is_running(settings: Settings) -> bool:
    try:
        status(settings)
    except PeerError as error:
        return isinstance(error, PeerTimeoutError)
    return True


class _Embedded:
    """One store for the process, which lives from its first client until its last one closes."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = Mutex()
        self._server: StoreServer | None = None
        self._clients: set[object] = set()

    def new_client(self, settings: Settings, address: Address) -> Store:
        # Imported here so that clients of other stores do not load the server's kernels.
        from kvferry.store.server import StoreServer

        client = object()
        with self._lock:
            if self._server is None:
                # In an engine, advertise_host and socket_group are the agent's.
                embedded = replace(settings, links=LINKS, advertise_host=None, socket_group=None)
                self._server = StoreServer([address], embedded)
                budget = format_size(self._server.memory.budget_bytes)
                logger.info("No store is running, so this process embeds one of %s", budget)
            self._clients.add(client)
            address = parse_address(self._server.addresses[0])
        return Store(address, settings, lambda: self._drop(client))

    def get_settings(self, address: str) -> dict[str, object] | None:
        """Return the embedded store's effective settings, or None if it is not at `address`."""
        server = self._server
        if server is None or address not in server.addresses:
            return None
        return asdict(server.settings) | {"memory": server.memory.budget_bytes}

    def _drop(self, client: object) -> None:
        with self._lock:
            if self._clients == {client} and self._server:
                self._server.close()
                self._server = None
            self._clients.discard(client)


_embedded = _Embedded()

"""Membership from etcd: a key for each node, under a lease that the node renews."""

import base64
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from etcd3gw.lease import Lease

from kvferry.cluster.address import ClusterAddress
from kvferry.cluster.messages import Card, Mark
from kvferry.cluster.registry import Listing, Registry
from kvferry.errors import PeerError
from kvferry.transfer.address import Address, parse_address

LEASE_S = 10
_REREAD_S = 60.0  # an etcd that was rebuilt may have reached the same revision with other keys


class _Record(msgspec.Struct):
    address: str
    card: Card


class Source(Registry):
    def __init__(self, address: ClusterAddress, timeout_s: float) -> None:
        self._session = requests.Session()
        self._session.trust_env = False  # a proxy for the internet would not reach etcd
        self._clients = [
            Etcd3Client(host, port, timeout=timeout_s, api_path="/v3/", session=self._session)
            for host, port in address.servers
        ]
        self._prefix = f"/kvferry/{address.name}/"
        self._listing, self._revision, self._count, self._trusted_until = Listing({}), 0, 0, 0.0
        self._lease: Lease | None = None

    def read(self) -> Listing:
        with self._etcd() as client:
            if time.monotonic() > self._trusted_until or self._has_changed(client):
                reply = self._range(client)
                self._listing = self._listing_of(reply.get("kvs", []))
                self._revision, self._count = _revision(reply), int(reply.get("count", 0))
                self._trusted_until = time.monotonic() + _REREAD_S
        return self._listing

    def _has_changed(self, client: Etcd3Client) -> bool:
        """Renewing a lease makes no revision, so a calm cluster costs the read of one key."""
        now = _revision(client.post(client.get_url("kv/range"), json={"key": _b64(self._prefix)}))
        if now <= self._revision:
            return now < self._revision
        reply = self._range(client, keys_only=True, min_mod_revision=self._revision + 1)
        if "kvs" in reply or int(reply.get("count", 0)) != self._count:
            return True
        self._revision = _revision(reply)
        return False

    def _range(self, client: Etcd3Client, **options: object) -> Any:
        """etcd3gw's own `get` leaves out the revision and the count."""
        keys = {"key": _b64(self._prefix), "range_end": _b64(self._prefix[:-1] + "0")}
        return client.post(client.get_url("kv/range"), json=keys | options)

    def _listing_of(self, pairs: list[dict[str, str]]) -> Listing:
        nodes: dict[Address, Card | None] = {}
        marks = []
        for pair in pairs:
            with contextlib.suppress(ValueError):  # a key that someone else put there
                value = base64.b64decode(pair.get("value", ""))
                if base64.b64decode(pair["key"]).startswith(f"{self._prefix}clears/".encode()):
                    marks.append(msgspec.json.decode(value, type=Mark))
                else:
                    record = msgspec.json.decode(value, type=_Record)
                    nodes[parse_address(record.address)] = record.card
        return Listing(nodes, tuple(marks))

    def enrol(self, address: str, card: Card) -> None:
        with self._etcd() as client:
            key = f"{self._prefix}nodes/{card.id.hex()}"
            if self._lease and Lease(self._lease.id, client).refresh() > 0 and client.get(key):
                return
            lease = client.lease(LEASE_S)
            client.put(key, msgspec.json.encode(_Record(address, card)), lease)
            self._lease = lease

    def withdraw(self) -> None:
        if self._lease:
            with self._etcd() as client:
                Lease(self._lease.id, client).revoke()

    def record(self, mark: Mark) -> None:
        """A key for each serial, so that a slow writer cannot replace a later clear."""
        series = f"{self._prefix}clears/{mark.origin.hex()}/{mark.namespace}/"
        key = f"{series}{mark.serial:020}"
        with self._etcd() as client:
            client.put(key, msgspec.json.encode(mark))
            client.delete(series, range_end=key)

    def close(self) -> None:
        self._session.close()

    @contextlib.contextmanager
    def _etcd(self) -> Iterator[Etcd3Client]:
        """The first server that takes a connection. After a failure, the next one comes first."""
        for tries_left in reversed(range(len(self._clients))):
            client = self._clients[0]
            try:
                if tries_left and time.monotonic() > self._trusted_until:
                    client.status()
                break
            except _FAULTS:
                self._give_up_on(client)
        try:
            yield client
        except _FAULTS as error:
            self._give_up_on(client)
            raise PeerError(
                f"etcd at {client.base_url} failed ({_cause(error)}). "
                "Check the address, and that etcd is running and has a quorum."
            ) from None

    def _give_up_on(self, client: Etcd3Client) -> None:
        self._clients = [each for each in self._clients if each is not client] + [client]
        self._trusted_until = 0.0
        self._session.close()  # its pool would keep any second connection to the dead server


# The last two are what a reply from something other than etcd leads to.
_FAULTS = Etcd3Exception, requests.RequestException, KeyError, TypeError


def _cause(error: Exception) -> str:
    """The texts of failed connections hold addresses of objects, so no two would be alike."""
    if type(error) is Etcd3Exception:
        return str(error.detail_text).strip()[:200]
    return type(error).__name__


def _revision(reply: Any) -> int:
    return int(reply["header"]["revision"])


def _b64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()

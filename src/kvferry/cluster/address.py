"""Cluster addresses: etcd://HOST:PORT[,...]/NAME and dns://[SERVER/]NAME:PORT."""

import ipaddress
import re
from typing import NamedTuple

from kvferry.errors import SettingsError
from kvferry.transfer.address import TcpAddress, parse_host_port

_ETCD_PORT, _DNS_PORT = 2379, 53
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class ClusterAddress(NamedTuple):
    text: str
    name: str  # which its nodes and clients must agree on
    servers: tuple[TcpAddress, ...]  # etcd's; or a DNS server, if not the system's
    service: TcpAddress | None = None  # the DNS name, and every node's port

    def __str__(self) -> str:
        return self.text


def is_cluster(text: str | None) -> bool:
    return text is not None and text.strip().lower().startswith(("etcd:", "dns:"))


def parse_cluster(text: str) -> ClusterAddress:
    text = text.strip()
    scheme, _, rest = text.partition("://")
    servers, _, last = rest.rstrip("/").rpartition("/")
    try:
        if scheme.lower() == "etcd" and _NAME.fullmatch(last):
            return ClusterAddress(
                text, last, tuple(_server(each, _ETCD_PORT) for each in servers.split(","))
            )
        if scheme.lower() == "dns":
            service = parse_host_port(last, "cluster")
            resolvers = (_server(servers, _DNS_PORT),) if servers else ()
            if service.port and all(ipaddress.ip_address(each.host) for each in resolvers):
                # Only the first label, as pods of other namespaces spell the rest differently.
                return ClusterAddress(text, service.host.partition(".")[0], resolvers, service)
    except ValueError:
        pass  # reported below, like any other malformed address
    raise SettingsError(
        f"{text!r} is not a cluster's address. Write etcd://HOST:PORT/NAME, dns://NAME:PORT or "
        "dns://SERVER_IP/NAME:PORT."
    )


def _server(text: str, default_port: int) -> TcpAddress:
    if "@" in text or "/" in text:
        raise ValueError(text)
    has_port = ":" in text.rpartition("]")[2]
    return parse_host_port(text if has_port else f"{text}:{default_port}", "cluster")

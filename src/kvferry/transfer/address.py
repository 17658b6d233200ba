"""Addresses: unix:///PATH, unix://@NAME (Linux's abstract sockets) and tcp://HOST:PORT."""

import contextlib
import ipaddress
import os
import socket
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvferry.errors import SettingsError

MAX_PATH_BYTES = 103  # the smallest sun_path among supported systems, less its terminator


class UnixAddress(NamedTuple):
    path: str

    @property
    def is_abstract(self) -> bool:
        return self.path.startswith("@")

    def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        return [(socket.AF_UNIX, "\0" + self.path[1:] if self.is_abstract else self.path)]

    def __str__(self) -> str:
        return f"unix://{self.path}"


class TcpAddress(NamedTuple):
    host: str
    port: int

    def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return [(family, target) for family, _, _, _, target in found]

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


Address = UnixAddress | TcpAddress


def parse_address(text: str) -> Address:
    scheme, _, rest = str(text).strip().partition("://")
    if scheme.lower() == "unix" and len(rest) > 1 and rest[0] in "/@" and "\0" not in rest:
        if len(os.fsencode(rest)) > MAX_PATH_BYTES:
            raise SettingsError(f"{text} is too long for a socket. Use {MAX_PATH_BYTES} bytes.")
        return UnixAddress(rest)
    if scheme.lower() == "tcp":
        try:
            url = urlsplit(f"tcp://{rest}")
            if url.hostname and url.port is not None and url.path in ("", "/"):
                return TcpAddress(url.hostname.encode("idna").decode(), url.port)
        except ValueError:
            pass  # reported below, like any other malformed address
    raise SettingsError(
        f"{text!r} is not an address. Write unix:///absolute/path.sock or tcp://HOST:PORT."
    )


def parse_host_port(text: str, setting: str) -> TcpAddress:
    with contextlib.suppress(SettingsError):
        if isinstance(address := parse_address(f"tcp://{text.strip()}"), TcpAddress):
            return address
    raise SettingsError(
        f"Bad value for {setting}: {text!r}. Write HOST:PORT, as in 127.0.0.1:9400."
    )


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def advertised(address: Address, host: str | None) -> Address:
    """The address that others should dial to reach a listener on `address`."""
    if isinstance(address, UnixAddress):
        return address
    if host is None and address.host in ("0.0.0.0", "::"):
        host = socket.gethostname()
        try:
            ips = [target[0] for _, target in TcpAddress(host, address.port).resolve()]
        except OSError:
            ips = []
        # A pod's name resolves only inside the pod, but its IP works everywhere.
        usable = [ip for ip in ips if not is_loopback(ip) and (address.host == "::" or "." in ip)]
        host = usable[0] if usable else host
    return TcpAddress(host or address.host, address.port)

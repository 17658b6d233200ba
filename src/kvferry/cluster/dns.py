"""Membership from the address records of one name, such as a headless service's."""

import dns.exception
import dns.resolver

from kvferry.cluster.address import ClusterAddress
from kvferry.cluster.registry import Listing, Registry
from kvferry.errors import PeerError
from kvferry.transfer.address import TcpAddress


class Source(Registry):
    def __init__(self, address: ClusterAddress, timeout_s: float) -> None:
        assert address.service
        self._servers, self._service, self._timeout_s = address.servers, address.service, timeout_s

    def read(self) -> Listing:
        name, port = self._service
        try:
            return Listing({TcpAddress(ip, port): None for ip in self._resolve(name)})
        except dns.resolver.NXDOMAIN:  # how Kubernetes answers for a service with no ready pod
            return Listing({})
        except (dns.exception.DNSException, OSError) as error:
            raise PeerError(f"Cannot look up {name}: {error}. Check the DNS server.") from None

    def _resolve(self, name: str) -> list[str]:
        resolver = dns.resolver.Resolver(configure=not self._servers)
        for server in self._servers:
            resolver.port, resolver.nameservers = server.port, [server.host]
        for kind in "A", "AAAA":  # not both, which would list a dual-stack node twice
            answer = resolver.resolve(
                name, kind, search=True, lifetime=self._timeout_s, raise_on_no_answer=False
            )
            if ips := [record.to_text() for record in answer]:
                return ips
        return []

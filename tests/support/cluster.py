"""A DNS server and nodes, all on addresses that the tests own."""

import contextlib
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from benchmarks.processes import HOST, free_port
from kvferry.bench.serving import serve
from kvferry.cluster.member import serve_as_node
from kvferry.settings import load_settings
from kvferry.transfer.address import parse_address

SERVICE = "nodes.kvferry.test"


class NameServer(socketserver.UDPServer):
    """Answers for SERVICE with `ips`, as Kubernetes does for a headless service."""

    def __init__(self, ips, host=HOST):
        super().__init__((host, 0), None)
        self.ips, self.node_port = list(ips), free_port()
        self.address = f"dns://{host}:{self.server_address[1]}/{SERVICE}:{self.node_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        import dns.message
        import dns.rcode
        import dns.rrset

        query = dns.message.from_wire(request[0])
        reply, question = dns.message.make_response(query), query.question[0]
        if question.name.to_text() != f"{SERVICE}." or not self.ips:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        else:
            family = socket.AF_INET6 if ":" in self.ips[0] else socket.AF_INET
            if (kind := "A" if family == socket.AF_INET else "AAAA") == question.rdtype.name:
                reply.answer.append(dns.rrset.from_text(question.name, 1, "IN", kind, *self.ips))
        request[1].sendto(reply.to_wire(), client_address)

    def server_close(self):
        self.shutdown()
        super().server_close()


def node_here(cluster, listen=f"tcp://{HOST}:0", **settings):
    """A node in this process. It is nobody's first tier unless `listen` names a socket."""
    listen = [listen] if isinstance(listen, str) else listen
    hidden = [] if len(listen) > 1 else [f"unix://@kvferry-test-{np.random.bytes(8).hex()}"]
    loaded = load_settings({"cluster": cluster, "memory": "16MiB"} | settings)
    return serve_as_node([*map(parse_address, listen + hidden)], loaded)


@contextlib.contextmanager
def nodes_here(cluster, count=3, **settings):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(node_here(cluster, **settings)) for _ in range(count)]


def start_nodes(stack, cluster, *flags_of_each):
    """Nodes in processes of their own, started at once."""
    openings = [serve("--cluster", cluster, *map(str, flags)) for flags in flags_of_each]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(stack.enter_context, openings))


def entries(count, prefix="k", nbytes=1024):
    """Keys, and rows that follow from them."""
    keys = [f"{prefix}{number}" for number in range(count)]
    seeds = np.array([xxhash.xxh64_intdigest(key.encode()) for key in keys], np.uint64)
    return keys, seeds[:, np.newaxis] + np.arange(nbytes // 8, dtype=np.uint64)


def hits(store, keys, rows):
    """How many are found. Each must be right."""
    into = np.zeros_like(rows)
    found = np.array(store.get(keys, into=into))
    assert np.array_equal(into[found], rows[found])
    return int(found.sum())


def nodes_up(store):
    return sum(not node["fault"] for node in store.status()["nodes"])


def held(server):
    return server.status()["tiers"]["memory"]["entries"]

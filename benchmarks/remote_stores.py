"""Stores that are reached only by TCP: a kvferry cluster, Mooncake Store and Valkey."""

import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import kvferry
from benchmarks.etcd import Etcd
from benchmarks.peer_stores import MooncakeStore
from benchmarks.processes import HOST, free_port, running
from kvferry.bench.harness import StoreClient, private_memory
from kvferry.bench.ours import FerryStore
from kvferry.bench.serving import serve


def start_cluster(stack, nodes, memory_bytes, replicas=1):
    """Its address, and its nodes."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    address = stack.enter_context(closing(Etcd(folder).start())).address("bench")
    flags = ["--cluster", address, "--replicas", str(replicas), "--memory", str(memory_bytes)]
    flags += ["--listen", f"tcp://{HOST}:0", "--listen"]
    return address, [
        stack.enter_context(serve(*flags, f"unix://{folder}/{number}")) for number in range(nodes)
    ]


class FerryCluster(FerryStore):
    def start(self, nbytes):
        self._cleanup = ExitStack()
        address, _ = start_cluster(self._cleanup, self.options["nodes"], nbytes)
        self.store = self._cleanup.enter_context(kvferry.connect(address, first_tier="off"))
        return private_memory(nbytes)


class RemoteMooncake(MooncakeStore):
    """The full client, which lends no memory of its own, so that every entry crosses TCP."""

    def attach(self, nbytes, master, holder):
        own = f"{HOST}:{free_port()}"
        if self.store.setup(own, "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", master):
            raise RuntimeError("Mooncake's client did not start.")
        return private_memory(nbytes)


class Valkey(StoreClient):
    """Pipelined RESP straight to and from the rows, as Valkey's Python client copies each value.

    Options: the server's `io_threads`, the client's `connections`, and `window_bytes` in flight.
    """

    def start(self, nbytes):
        port, self.cleanup = free_port(), ExitStack()
        command = ["valkey-server", "--bind", HOST, "--port", port, "--save", ""]
        self.cleanup.enter_context(
            running([*command, "--io-threads", self.options["io_threads"]], port)
        )
        self.lanes = []
        for _ in range(self.options["connections"]):
            sock = self.cleanup.enter_context(socket.create_connection((HOST, port)))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.lanes.append((sock, sock.makefile("rb", 256)))
        self.threads = self.cleanup.enter_context(ThreadPoolExecutor(len(self.lanes)))
        return private_memory(nbytes)

    def prepare(self, entry_bytes, keys):
        window, count = max(1, self.options["window_bytes"] // entry_bytes), len(self.lanes)
        sets = [_command("SET", key, extra=1) + b"$%d\r\n" % entry_bytes for key in keys]
        gets = [_command("GET", key) for key in keys]
        sources, targets = (
            [row.data for row in memory[: len(keys) * entry_bytes].reshape(-1, entry_bytes)]
            for memory in (self.source, self.target)
        )

        def put(sock, replies, part):
            sock.sendmsg([each for at in part for each in (sets[at], sources[at], b"\r\n")])
            replies.read(len(b"+OK\r\n") * len(part))

        def get(sock, replies, part):
            sock.sendall(b"".join(gets[at] for at in part))
            for at in part:
                replies.readline()
                replies.readinto(targets[at])
                replies.read(2)

        def action(move):
            def run(lane):
                for start in range(lane * window, len(keys), count * window):
                    move(*self.lanes[lane], range(start, min(start + window, len(keys))))

            return lambda: list(self.threads.map(run, range(count)))

        return action(put), action(get)

    def count_present(self, keys):
        """A count alone, which is less than a lookup needs."""
        return int(self.ask("EXISTS", *keys)[1:])

    def clear(self):
        self.ask("FLUSHALL", "SYNC")

    def ask(self, *words):
        sock, replies = self.lanes[0]
        sock.sendall(_command(*words))
        return replies.readline()

    def close(self):
        self.cleanup.close()


def _command(*words, extra=0):
    body = "".join(f"${len(word)}\r\n{word}\r\n" for word in words)
    return f"*{len(words) + extra}\r\n{body}".encode()

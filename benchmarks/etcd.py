"""An etcd of one member, on loopback."""

import contextlib

from benchmarks.processes import HOST, free_port, running


class Etcd:
    def __init__(self, folder):
        self.port, self._peer_port, self._folder, self._runs = free_port(), free_port(), folder, 0
        self._running = contextlib.ExitStack()

    def address(self, name):
        return f"etcd://{HOST}:{self.port}/{name}"

    def start(self):
        """With no keys."""
        self._runs += 1
        clients, peers = (f"http://{HOST}:{port}" for port in (self.port, self._peer_port))
        command = ["etcd", "--data-dir", self._folder / f"etcd-{self._runs}"]
        command += ["--listen-client-urls", clients, "--advertise-client-urls", clients]
        command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
        command += ["--initial-cluster", f"default={peers}"]
        command += ["--heartbeat-interval", 20, "--election-timeout", 100]
        self._running.enter_context(running(command, self.port))
        return self

    def close(self):
        self._running.close()

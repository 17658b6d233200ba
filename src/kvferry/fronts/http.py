"""HTTP for those who watch a store: /metrics, /healthz and /readyz. It changes nothing.

It uses the standard library's handler, as aiohttp would add 11 MiB to the store's footprint.
"""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from kvferry.fronts.acceptor import Acceptor
from kvferry.fronts.metrics import StoreCollector
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_host_port
from kvferry.transfer.channel import Channel
from kvferry.transfer.listener import Listener

# The port needs no token, so strangers must not be able to use up the store's descriptors.
MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 1 << 16
# An interrupted connection keeps its thread for as long as that waits for the store.
_MAX_THREADS = 4 * MAX_CONNECTIONS
_TEXT = "text/plain; version=0.0.4; charset=utf-8"

Answer = tuple[int, str]


class Front:
    def __init__(self, store: StoreServer) -> None:
        address = parse_host_port(store.settings.http or "", "http")
        self.store = store
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(StoreCollector(store.status))
        ProcessCollector(registry=self._registry)
        # The store's locks are taken on another thread, so that a stuck one still gets an answer.
        self._asker = ThreadPoolExecutor(1, "kvferry-http-ask")
        listener = Listener(address, store.settings, needs_token=False)
        self._acceptor = Acceptor(
            "http", listener, store.settings.timeout_s, _admit_client, self._serve_client
        )
        self.address = self._acceptor.address

    def close(self) -> None:
        self._acceptor.close()
        self._asker.shutdown(wait=False, cancel_futures=True)

    def answer(self, path: str) -> Answer:
        if path == "/metrics":
            return self._ask(lambda: (200, generate_latest(self._registry).decode()))
        if path == "/healthz":
            return _verdict(self.store.is_listening, "The store has stopped listening. Restart it.")
        if path == "/readyz":
            return self._ask(self._readiness)
        return 404, "Ask for /metrics, /healthz or /readyz.\n"

    def _ask(self, question: Callable[[], Answer]) -> Answer:
        timeout_s = self.store.settings.timeout_s
        try:
            answer = self._asker.submit(question)
        except RuntimeError as error:  # the next request starts the thread again
            return _verdict(False, f"The store cannot answer: {error}.")
        try:
            return answer.result(timeout_s)
        except TimeoutError:
            answer.cancel()
            return _verdict(False, f"The store gave no answer within {timeout_s:g} s.")

    def _readiness(self) -> Answer:
        self.store.tiers.status()  # which takes the locks that a get needs
        return _verdict(self.store.admits_clients, "The store is stopping, or has no room.")

    def _serve_client(self, channel: Channel, ip: str) -> None:
        channel.socket.settimeout(channel.timeout_s)
        _Handler(channel.socket, (ip, 0), self)  # type: ignore[arg-type]


def _admit_client(open_channels: Collection[Channel]) -> bool:
    """Interrupt the oldest connections, so that idle ones cannot lock out a probe."""
    channels = list(open_channels)
    excess_count = max(0, len(channels) + 1 - MAX_CONNECTIONS)
    for channel in channels[:excess_count]:
        channel.interrupt()
    return len(channels) < _MAX_THREADS


class _Handler(BaseHTTPRequestHandler):
    server: Front  # type: ignore[assignment]

    def setup(self) -> None:
        super().setup()
        self.rfile = _Head(self.rfile)  # type: ignore[assignment]

    def do_GET(self) -> None:
        status, text = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", _TEXT)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any, **__: Any) -> None:
        """It would print a line for every request."""


class _Head:
    """A request's first bytes. The standard library would keep 6 MiB of headers."""

    def __init__(self, file: Any) -> None:
        self._file, self._left, self.close = file, MAX_REQUEST_BYTES, file.close

    def readline(self, limit: int) -> bytes:
        line: bytes = self._file.readline(min(limit, self._left))
        self._left -= len(line)
        return line


def _verdict(is_good: bool, trouble: str) -> Answer:
    return (200, "ok\n") if is_good else (503, trouble + "\n")

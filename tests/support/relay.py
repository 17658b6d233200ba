"""A network between a client and a server on loopback: it can be slow, watched or meddled with."""

import contextlib
import socket
import threading
import time

from kvferry.transfer.address import parse_address


class Relay:
    def __init__(self, address, bytes_per_s=None):
        self.bytes_per_s, self.seen, self.alter = bytes_per_s, bytearray(), lambda data: data
        self._target, self._pacing = parse_address(address), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                for pair in ends, ends[::-1]:
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                with self._pacing:
                    self.seen += data
                    time.sleep(len(data) / self.bytes_per_s if self.bytes_per_s else 0)
                target.sendall(self.alter(data))
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)

"""A store with both fronts in this process, and clients written from the protocols' texts."""

import socket
import struct
from contextlib import contextmanager
from typing import NamedTuple

from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.fronts.opening import open_fronts
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_host_port
from kvferry.transfer.listener import private_address

ANY_PORT = "127.0.0.1:0"
PUT, GET, EXIST, LIST, HEALTH = range(1, 6)


class Fronts(NamedTuple):
    server: StoreServer
    lm: str
    resp: str

    @property
    def address(self):
        return self.server.addresses[0]

    def memory(self, name):
        return self.server.memory.status()[name]

    def redis(self, **options):
        import redis

        return redis.Redis(*parse_host_port(self.resp, "resp"), **{"retry": None} | options)


@contextmanager
def serving(**settings):
    defaults = {"memory": "16MiB", "lm": ANY_PORT, "resp": ANY_PORT}
    with (
        StoreServer([private_address()], load_settings(defaults | settings)) as server,
        open_fronts(server) as addresses,
    ):
        yield Fronts(server, addresses["lm"], addresses["resp"])


def lm_request(command, key="", length=0, fmt=1, dtype=2, dims=(0, 0, 0, 0)):
    return struct.pack("<9i", command, length, fmt, dtype, 0, *dims) + key.encode().ljust(150)


def lm_put(key, value):
    return lm_request(PUT, key, len(value), 1, 6, (len(value), 0, 0, 0)) + value


def resp_request(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


class Raw:
    def __init__(self, address, source=None):
        self.socket = socket.create_connection(
            parse_host_port(address, "front"), 20, source and (source, 0)
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def rest(self):
        """All that comes until the front closes the connection."""
        data = b""
        try:
            while more := self.file.read1():
                data += more
        except ConnectionResetError:
            pass
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


class Lm(Raw):
    def ask(self, command, key=""):
        self.send(lm_request(command, key))
        return struct.unpack("<9i", self.file.read(36))

    def put(self, key, value):
        self.send(lm_put(key, value))
        assert self.ask(HEALTH)[0] == 200  # a put has no reply

    def get(self, key):
        code, length, *_ = self.ask(GET, key)
        return self.file.read(length) if code == 200 else None

    def exists(self, key):
        return self.ask(EXIST, key)[0] == 200

    @staticmethod
    def put_request(key, value):
        return lm_put(key, value)

    @staticmethod
    def get_request(key):
        return lm_request(GET, key)


class Resp(Raw):
    def ask(self, *words):
        self.send(resp_request(*words))
        return self.file.readline()

    def put(self, key, value):
        assert self.ask(b"SET", key.encode(), value) == b"+OK\r\n"

    def get(self, key):
        length = int(self.ask(b"GET", key.encode())[1:])
        return self.file.read(length + 2)[:-2] if length >= 0 else None

    def exists(self, key):
        return self.ask(b"EXISTS", key.encode()) == b":1\r\n"

    @staticmethod
    def put_request(key, value):
        return resp_request(b"SET", key.encode(), value)

    @staticmethod
    def get_request(key):
        return resp_request(b"GET", key.encode())


def import_lmcache(*arguments):
    return CliRunner().invoke(app, ["import-lmcache", *map(str, arguments)], catch_exceptions=False)

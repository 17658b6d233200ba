"""A prefix of the tests' bucket, and stores that use it."""

import os
import threading
import uuid
from contextlib import contextmanager

from benchmarks.processes import HOST
from benchmarks.s3 import BUCKET, WRITER
from kvferry.store.bucket.layout import PACKS, ROOT
from tests.support.disk import running
from tests.support.relay import Relay


class Prefix:
    def __init__(self, s3, monkeypatch):
        name = f"tests/{uuid.uuid4().hex}"
        self.address, self._s3, self._patch = f"s3://{BUCKET}/{name}", s3, monkeypatch
        self.whole, self.objects = s3.client(name), s3.client(f"{name}/{ROOT}")
        for variable in [each for each in os.environ if each.startswith("AWS_")]:
            monkeypatch.delenv(variable)
        self.reach_by(s3.port)
        monkeypatch.setattr("kvferry.store.bucket.follower.POLL_S", 0.05)
        monkeypatch.setattr("kvferry.store.bucket.janitor.PAUSE_S", 0.05)

    def reach_by(self, port):
        """For the stores that start from now on."""
        for variable, value in self._s3.variables(port).items():
            self._patch.setenv(variable, value)

    def store(self, disk=None, **settings):
        settings = {"object_store": self.address} | settings
        return running(disk, **({} if disk else {"disk_size": None}) | settings)

    @contextmanager
    def deaf_store(self, **settings):
        """It lists the bucket only as it starts, and before a removal."""
        with self._patch.context() as patch:
            patch.setattr("kvferry.store.bucket.follower.POLL_S", 1000)
            opening = self.store(**settings)
            store = opening.__enter__()
        try:
            yield store
        finally:
            opening.__exit__(None, None, None)

    def sizes(self, folder=PACKS):
        return {each["path"]: each["size"] for each in self.objects.list(folder).collect()}

    def read(self, path):
        return bytes(self.objects.get(path).bytes())

    def fresh_get(self, keys, **settings):
        with self.store(**settings) as store:
            return store.get(keys)


class _Judged:
    """A client's socket, which ends where `judge` says no."""

    def __init__(self, client, judge):
        self._client, self._judge = client, judge

    def recv(self, nbytes):
        data = self._client.recv(nbytes)
        return data if self._judge(data, self._client) else b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.close()


class Gate(Relay):
    """Stands between stores and the server, and can cut, refuse or hold their requests."""

    def __init__(self, port):
        super().__init__(f"tcp://{HOST}:{port}")
        self.port, self._judge = int(self.address.rpartition(":")[2]), lambda request, client: True

    def _forward(self, source, target):
        if source.getsockname()[1] == self.port:
            source = _Judged(source, lambda *args: self._judge(*args))
        super()._forward(source, target)

    @contextmanager
    def _judging(self, judge):
        before, self._judge = self._judge, judge
        try:
            yield
        finally:
            self._judge = before

    def cut(self):
        return self._judging(lambda *_: False)

    def refusing(self, method=b"", status=403, code="QuotaExceeded"):
        """As S3 does, it quotes the key."""

        def judge(request, client):
            if not request.startswith(method):
                return True
            body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{WRITER}</AWSAccessKeyId></Error>"
            head = f"HTTP/1.1 {status} Error\r\nConnection: close\r\nContent-Length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            while client.recv(1 << 16):
                pass
            return False

        return self._judging(judge)

    @contextmanager
    def holding(self, text):
        freed = threading.Event()
        with self._judging(lambda request, _: text not in request[:2000] or freed.wait()):
            try:
                yield
            finally:
                freed.set()

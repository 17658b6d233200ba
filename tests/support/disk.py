"""Stores with a disk tier, and values that can be told from their keys."""

import os
import threading
from contextlib import contextmanager

import pytest
from blake3 import blake3

import kvferry
from kvferry.settings import load_settings
from kvferry.store.disk.folder import DATA
from kvferry.store.server import StoreServer
from kvferry.transfer.listener import private_address

SIZE = 5000


@contextmanager
def running(disk, links=None, **settings):
    """A client of a server in this process."""
    settings = {"memory": "4MiB", "disk": disk, "disk_size": "64MiB"} | settings
    with (
        StoreServer([private_address()], load_settings(settings)) as server,
        kvferry.connect(server.addresses[0], links=links) as store,
    ):
        yield store


@contextmanager
def stuck(owner, name, when=lambda *_: True):
    """Calls block until the end of the block. Gives an event that is set once one has."""
    arrived, freed, real = threading.Event(), threading.Event(), getattr(owner, name)

    def blocked(*args, **options):
        if when(*args):
            arrived.set()
            freed.wait()
        return real(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, blocked)
        try:
            yield arrived
        finally:
            freed.set()


def names(count, prefix="key"):
    return [f"{prefix}{index}" for index in range(count)]


def value(key, size=SIZE):
    return blake3(key.encode()).digest(int(size))


def values(keys, size=SIZE):
    return [value(key, size) for key in keys]


def put(store, keys, size=SIZE):
    return store.put(keys, values(keys, size))


def tier(store, name="disk"):
    return store.status()["tiers"][name]


def damage(disk):
    """Spoils every entry that has been written."""
    for path in disk.glob(f"*{DATA}"):
        path.write_bytes(b"\xa5" * path.stat().st_size)


def push_out(store, nbytes):
    """Evicts all else from a memory of this size."""
    keys = names(nbytes // 4096, os.urandom(8).hex())
    for start in range(0, len(keys), 16):
        put(store, keys[start : start + 16], 4096)
        store.flush()

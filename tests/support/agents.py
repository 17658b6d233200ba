import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import kvferry
from kvferry.transfer.channel import Channel
from kvferry.transfer.links.packing import Pace

LOOPBACK = "tcp://127.0.0.1:0"

# Settings that force each way of moving bytes.
LINK_SETTINGS = {
    "shm": {"links": "shm"},
    "cma": {"links": "cma"},
    "tcp": {"links": "tcp", "listen": LOOPBACK},
    "tcp-unix": {"links": "tcp"},
    "tls": {"links": "tcp", "listen": LOOPBACK, "token": "secret", "tls": True},
    "nixl": {"links": "nixl"},
}
# With memory on a simulated GPU: the way as above, and whether the owner's is there too.
GPU_LINKS = {
    "cuda-ipc": ({"links": "cuda-ipc"}, True),
    "shm-gpu": (LINK_SETTINGS["shm"], False),
    "cma-gpu": (LINK_SETTINGS["cma"], False),
    "tcp-gpu": (LINK_SETTINGS["tcp"], True),
}
ALL_LINKS = [*LINK_SETTINGS, "nixl-lasting", "packed", "packed-gpu", *GPU_LINKS]


def marked(link, *others):
    """For `parametrize`. The quick suite has no time for the links that start NIXL or a GPU."""
    is_slow = link.startswith(("nixl", "tls", "packed")) or link in GPU_LINKS
    return pytest.param(link, *others, marks=[pytest.mark.slow] * is_slow)


class LastingAgent(kvferry.Agent):
    def register(self, memory):
        return super().register(memory, lasting=True)


class GpuAgent(kvferry.Agent):
    """The arrays that it registers become device memory, which a test can still look at."""

    def register(self, memory):
        from tests.support.gpus import only_simulated

        return super().register(only_simulated().alias(memory))


@contextmanager
def agent_pair(link, **settings):
    if link.startswith("packed"):
        with (
            mock.patch.object(Pace, "should_pack", return_value=True),
            agent_pair(link.replace("packed", "tcp"), **settings) as pair,
        ):
            yield pair
        return
    kinds = [LastingAgent if link == "nixl-lasting" else kvferry.Agent] * 2
    chosen, owns_gpu = GPU_LINKS.get(link) or (LINK_SETTINGS[link.removesuffix("-lasting")], False)
    if link in GPU_LINKS:
        kinds = GpuAgent if owns_gpu else kvferry.Agent, GpuAgent
    with kinds[0](**chosen | settings) as owner, kinds[1](**chosen | settings) as reader:
        yield owner, reader


def reader_for(link, **settings):
    """With default links, but for those that it has to ask for."""
    return kvferry.Agent(**(LINK_SETTINGS[link] if link in ("nixl", "tls") else {}) | settings)


def random_bytes(shape, seed=0):
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def random_pages(agent, shape, seed=0):
    pages = agent.allocate(shape, np.uint8)
    pages[:] = random_bytes(shape, seed)
    return pages


class Gate:
    """Holds the first thread that reaches it until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def pause(self):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(60)

    def await_arrival(self):
        assert self.reached.wait(30)

    def open(self):
        self.opened.set()

    def before(self, monkeypatch, owner, name, when=lambda *_: True):
        original = getattr(owner, name)

        def paused(*args, **kwargs):
            if when(*args):
                self.pause()
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, paused)
        return self

    def after(self, monkeypatch, owner, name, when=lambda *_: True):
        original = getattr(owner, name)

        def paused(*args, **kwargs):
            result = original(*args, **kwargs)
            if when(*args):
                self.pause()
            return result

        monkeypatch.setattr(owner, name, paused)
        return self

    def before_sending(self, monkeypatch, kind):
        return self.before(monkeypatch, Channel, "send", lambda _, sent, *__: type(sent) is kind)

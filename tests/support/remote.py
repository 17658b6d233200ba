"""Agents and store clients for `Worker` to run in other processes."""

import threading
import time

import numpy as np
import pytest

import kvferry
from kvferry.bench.worker import Worker, factory_name
from kvferry.transfer import borrowing
from tests.support.agents import Gate, random_bytes, random_pages


def spawn(kind, *args, **options):
    return Worker(factory_name(kind), *args, **options)


class RemoteAgent:
    def __init__(self, settings, shape, clock_skew_s=0):
        for name in ("time", "monotonic"):
            real = getattr(time, name)
            setattr(time, name, lambda clock=real: clock() + clock_skew_s)
        self.agent = kvferry.Agent(**settings)
        self.pages = random_pages(self.agent, shape)
        self.region = self.agent.register(self.pages)

    def addresses(self):
        return self.agent.addresses

    def offer(self, blocks, ttl_s=None):
        self.latest = self.agent.offer(self.region, blocks, ttl_s=ttl_s)
        return self.latest.ticket

    def outcome(self):
        return self.latest.wait(20)

    def keep_registered(self):
        self.region.lasting()

    def free_pages(self, cancel=False):
        self.region.close(cancel=cancel)
        self.pages = self.region = self.latest = None

    def pull_until_copy(self, ticket, blocks):
        self.gate = Gate().before(pytest.MonkeyPatch(), borrowing, "read")
        self.latest = self.agent.pull(ticket, self.region, blocks)
        self.gate.await_arrival()

    def start_pulls(self, tickets):
        pulls = [self.agent.pull(each, self.region, range(len(self.pages))) for each in tickets]
        pulls[5].wait()

    def finish_pull(self):
        self.gate.open()
        return self.latest.wait(20).nbytes


class RemoteClient:
    def __init__(self, address):
        self.store = kvferry.connect(address)

    def _start_until(self, step, action):
        self.gate = Gate().before(pytest.MonkeyPatch(), borrowing, step)
        self.result = None

        def run():
            try:
                self.result = action()
            except kvferry.KVFerryError as error:
                self.result = type(error).__name__

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()
        self.gate.await_arrival()

    def put_until_copy(self, keys, size):
        self._start_until("write", lambda: self.store.put(keys, random_bytes((len(keys), size))))

    def get_until_copy(self, keys, size):
        self.rows = np.zeros((len(keys), size), np.uint8)
        self._start_until("read", lambda: self.store.get(keys, into=self.rows))

    def resume(self):
        self.gate.open()
        self.thread.join()
        return self.result

    def largest_byte(self):
        return int(self.rows.max())

    def get_text(self, key):
        return self.store.get([key])[0].decode()

"""Input past a limit is refused at little cost, in a process that could not afford to accept it.

Where it can be, the input is endless or far too large. Limits that drop or queue instead of
refusing are tested beside their code.
"""

import contextlib
import itertools
import re
import resource
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import as_strided

import kvferry
from kvferry.bench.serving import serve
from kvferry.cache import manifest
from kvferry.errors import KVFerryError
from kvferry.kv.spans import MAX_SPANS
from kvferry.settings import GIB, MIB, load_settings
from kvferry.simulation.trace import read_trace
from kvferry.telemetry.step_report import merge_dir
from kvferry.transfer import agent, handshake, protocol, server
from kvferry.transfer.address import parse_address
from kvferry.transfer.channel import allow_more_files
from kvferry.transfer.listener import private_address
from kvferry.transfer.ticket import Ticket, seal, write_ticket
from tests.support.remote import spawn

pytestmark = pytest.mark.slow

HUGE = 1 << 33
ROOM_BYTES, CPU_S = 192 * MIB, 5
# These have to build all that is allowed before they can tell.
MORE_ROOM_BYTES = {"pieces_in_a_copy": 16 * MAX_SPANS + ROOM_BYTES, "leases": 512 * MIB}


def repeated(shape):
    return np.broadcast_to(np.uint8(0), shape)


class Capped:
    def __init__(self, address, folder):
        allow_more_files()
        self.address, self.folder = address, Path(folder)
        self.store = kvferry.connect(address)

    def refusal(self, case):
        """What it was told, and the CPU seconds that took."""
        with kvferry.Agent(timeout_s=60) as self.agent, contextlib.ExitStack() as self.cleanup:
            self.region = self.agent.register(np.zeros(4))
            room = MORE_ROOM_BYTES.get(case, ROOM_BYTES)
            cap = psutil.Process().memory_info().data + room
            resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
            began = time.process_time()
            try:
                told = getattr(self, case)()
            except (KVFerryError, MemoryError) as error:
                told = f"{type(error).__name__}: {error}"
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
            return str(told), time.process_time() - began

    def ticket(self):
        return self.agent.offer(self.region, [0]).ticket

    def sparse_file(self):
        with (path := self.folder / "files/huge.json").open("wb") as file:
            file.truncate(HUGE)
        return path

    def control(self):
        np.ones(2 * ROOM_BYTES, np.uint8)

    def offered_blocks(self):
        self.agent.offer(self.region, range(HUGE))

    def pulled_blocks(self):
        self.agent.pull(self.ticket(), self.region, repeated(HUGE))

    def pieces_in_a_copy(self):
        self.store.put(range_of_keys(1024), repeated((1024, 1 << 20)))

    def pieces_in_a_block(self):
        self.store.put(["key"], as_strided(np.zeros(1, np.uint8), (1, HUGE), (0, 0)))

    def tensors(self):
        kvferry.paged_kv([np.zeros((1, 1))] * (1 << 22), "block dim")

    def keys(self):
        self.store.contains(itertools.repeat("key"))

    def ranges(self):
        self.store.get(range_of_keys(1 << 16), ranges=[(0, 0)] * (1 << 16))

    def ranges_of_one_key(self):
        self.store.get(["key"], ranges=repeated((HUGE, 2)))

    def entry(self):
        self.store.put(["key"], [np.empty(128 * MIB, np.uint8)])

    def allocation(self):
        self.agent.allocate(GIB << 20)

    def budget(self):
        kvferry.connect(memory="1024TiB")

    def replicas(self):
        load_settings({"replicas": 9})

    def quotas(self):
        load_settings({"quotas": dict.fromkeys(range_of_keys(10_000), "1MiB")})

    def settings_file(self):
        load_settings({}, self.sparse_file())

    def trace_line(self):
        read_trace(self.sparse_file(), 16)

    def step_file(self):
        return merge_dir(self.sparse_file().parent)["skipped"]

    def addresses(self):
        kvferry.Agent(listen=["tcp://127.0.0.1:0"] * 100_000)

    def leases(self):
        while True:
            self.ticket()

    def pending_pulls(self):
        owner = self.cleanup.enter_context(kvferry.Agent())
        ticket = owner.offer(owner.register(np.zeros(4)), [0], ready_layers=0).ticket
        self.cleanup.enter_context(mock.patch.object(agent, "MAX_LEASES", 2048))  # to save seconds
        while True:
            self.agent.pull(ticket, self.region, [0])

    def peers(self):
        # Each peer's thread would reserve a stack, which counts although it is never touched.
        self.cleanup.callback(threading.stack_size, threading.stack_size(128 * 1024))
        nobody = (f"unix://{self.folder}/nobody.sock",)
        for boot in range(agent.MAX_PEERS + 1):
            self.agent.keep(write_ticket(Ticket(nobody, boot.to_bytes(16), bytes(16), 60), ()))

    def connections(self):
        for _ in range(server.MAX_CONNECTIONS + 1):
            self.dial()

    def dial(self):
        channel, _ = handshake.dial(parse_address(self.address), self.store.settings)
        self.cleanup.callback(channel.close)
        return channel

    def message(self):
        (channel := self.dial()).socket.sendall(protocol.HEADER.pack(protocol.MAGIC, (1 << 32) - 1))
        channel.expect(protocol.Done)

    def long_ticket(self):
        self.agent.renew("kvf1.".ljust(128 * MIB, "A"))

    def long_vllm_ticket(self):
        manifest.read_manifest("kvh1.".ljust(128 * MIB, "A"), ())

    def layers_and_heads_of_a_vllm_ticket(self):
        ids, endpoints = [bytes(16)] * 3, [[[self.address], bytes(16)]]
        sources = [[0, 0, 0, 0, manifest.MAX_HEADS, 0]] * manifest.MAX_SOURCES
        fields = [*ids, 16, 1, endpoints, ["kv"], [[0] * 100_000], sources]
        manifest.read_manifest(seal("kvh1", fields, ()), ())


def range_of_keys(count):
    return list(map(str, range(count)))


REFUSALS = {
    "offered_blocks": "LimitError.*4,194,304",
    "pulled_blocks": "LimitError.*4,194,304",
    "pieces_in_a_copy": "LimitError.*67,108,864",
    "pieces_in_a_block": "LimitError.*1,048,576",
    "tensors": "LayoutError.*4096",
    "keys": "LimitError.*1,048,576",
    "ranges": "LimitError.*8,388,608",
    "ranges_of_one_key": "LimitError.*8,388,608",
    "entry": "EntryTooLargeError",
    "allocation": "LimitError.*does not fit",
    "budget": "LimitError.*does not fit",
    "replicas": "SettingsError.*8",
    "quotas": "SettingsError.*128",
    "settings_file": "SettingsError.*1 MiB",
    "trace_line": "TraceError.*16,777,216",
    "step_file": "64 MiB",
    "addresses": "SettingsError.*at most",
    "leases": "LimitError.*65,536 leases",
    "pending_pulls": "LimitError.*2,048 pulls",
    "peers": "LimitError.*1024 live peers",
    "message": "LimitError",
    "long_ticket": "TicketError",
    "long_vllm_ticket": "TicketError",
    "layers_and_heads_of_a_vllm_ticket": "TicketError",
    "control": "MemoryError",
    "connections": "LimitError.*too many connections",
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "files").mkdir()
    with (
        serve("--listen", str(private_address()), "--memory", "16MiB") as store,
        spawn(Capped, store.addresses[0], str(folder), env={"TMPDIR": str(folder)}) as process,
    ):
        yield process, psutil.Process(store.process.pid)


@pytest.mark.parametrize("case", REFUSALS)
def test_input_past_a_limit_is_refused(capped, case):
    process, store = capped
    # The store starts a thread for each connection.
    cap = resource.RLIM_INFINITY if case == "connections" else store.memory_info().data + ROOM_BYTES
    store.rlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
    told, cpu_s = process.refusal(case)
    assert re.search(REFUSALS[case], told)
    assert cpu_s < CPU_S * (4 if case in MORE_ROOM_BYTES else 1)

"""LMCache's unchanged clients on the fronts, and folders that its own backends wrote."""

import json
import socket
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lmcache.v1.memory_management import MemoryFormat
from lmcache.v1.server.__main__ import LMCacheServer

from benchmarks.lmcache_clients import Engine, bytes_of, key_of
from benchmarks.processes import HOST, free_port
from kvferry.bench.serving import serve
from kvferry.settings import KIB
from tests.support.fronts import EXIST, GET, HEALTH, PUT, Raw, import_lmcache, lm_request

PASSWORD = "secret"


@pytest.fixture
def fronts(address, monkeypatch):
    """A store in another process: LMCache's RESP client holds the GIL while it awaits replies."""
    monkeypatch.setenv("KVFERRY_RESP_PASSWORD", PASSWORD)
    lm, resp = (f"{HOST}:{free_port()}" for _ in range(2))
    with serve("--listen", address, "--memory", "16MiB", "--lm", lm, "--resp", resp):
        yield SimpleNamespace(address=address, lm=lm, resp=resp)


def new_engine(**extra_config):
    return closing(Engine(512 * KIB, 0.05, password=PASSWORD, **extra_config))


def url_of(fronts, scheme):
    hosts = {"lm": fronts.lm, "redis": f":{PASSWORD}@{fronts.resp}", "resp": fronts.resp}
    return f"{scheme}://{hosts[scheme]}"


def assert_serves(engine, client, key, chunk):
    assert engine.run(client.exists(key))
    copy = engine.run(client.get(key))
    assert np.array_equal(bytes_of(copy), bytes_of(chunk))
    assert (copy.get_shapes(), copy.get_dtypes()) == (chunk.get_shapes(), chunk.get_dtypes())
    assert copy.get_memory_format() == chunk.get_memory_format()
    copy.ref_count_down()


@pytest.mark.parametrize("scheme", ["lm", "redis", "resp"])
def test_chunks_come_back_as_they_were_put(fronts, scheme):
    with new_engine() as engine, engine.connected(url_of(fronts, scheme)) as client:
        chunks = [engine.chunk(0), engine.chunk(1)]
        if scheme != "resp":  # that one has only whole chunks
            chunks += [
                engine.chunk(2, torch.Size([7, 2, 64]), torch.float16, MemoryFormat.KV_T2D),
                engine.chunk(3, torch.Size([1, 1, 9, 576]), torch.uint8, MemoryFormat.KV_MLA_FMT),
            ]
        keys = [key_of(-1), key_of(1 << 255, "modèle"), key_of(2).get_first_layer()]
        for key in keys:
            assert not engine.run(client.exists(key))
            assert scheme == "resp" or engine.run(client.get(key)) is None
            for chunk in chunks:
                engine.run(client.put(key, chunk))
                assert_serves(engine, client, key, chunk)
        assert engine.run(client.batched_async_contains("id", [*keys, key_of(9), keys[0]])) == 3


@pytest.mark.parametrize("scheme", ["lm", "redis", "resp"])
def test_a_folder_of_the_fs_backend_starts_each_client_warm(fronts, folder, scheme):
    has_records = scheme != "resp"
    with new_engine(save_chunk_meta=has_records) as engine:
        chunks = {key_of(number - 2): engine.chunk(number) for number in range(5)}
        if has_records:
            chunks[key_of(9).get_first_layer()] = engine.chunk(9, torch.Size([2, 1, 5, 512]))
        with engine.connected(f"fs://localhost:0{folder}/fs") as writer:
            for key, chunk in chunks.items():
                engine.run(writer.put(key, chunk))
        flags = [] if has_records else ["--raw"]
        report = json.loads(import_lmcache(folder / "fs", fronts.address, "--json", *flags).stdout)
        assert (report["imported_files"], report["skipped"]) == (len(chunks), [])
        with engine.connected(url_of(fronts, scheme)) as client:
            for key, chunk in chunks.items():
                assert_serves(engine, client, key, chunk)


def test_our_replies_are_those_of_their_server_byte_for_byte(fronts):
    keys = [key_of(number).to_string() for number in range(5)]
    requests = lm_request(HEALTH, keys[0])
    for code in range(9):
        key, other = keys[code % 4], keys[code % 5]
        requests += lm_request(PUT, key, code, 8 - code, code, (code, 0, code % 2, 0))
        requests += bytes(range(code)) + lm_request(GET, key)
        requests += lm_request(EXIST, other) + lm_request(GET, other)
    server, (near, far) = LMCacheServer("127.0.0.1", 0, "cpu"), socket.socketpair()
    with server.server_socket, near, Raw(fronts.lm) as client:
        for sock in (near, client.socket):
            sock.sendall(requests)
            sock.shutdown(socket.SHUT_WR)
        server.handle_client(far)
        assert client.rest() == near.recv(1 << 16, socket.MSG_WAITALL) != b""

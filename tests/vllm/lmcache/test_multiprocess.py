"""Real vLLM, through LMCache's multiprocess server, with kvferry behind that."""

import json
import sys
from contextlib import ExitStack

import pytest

from benchmarks.processes import HOST, free_port, running
from tests.support.fronts import import_lmcache, serving
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of, save_checkpoint
from tests.vllm.support.engines import Engine

CHUNKS, CHUNK_TOKENS, PASSWORD = 3, 256, "secret"


def resp_adapter(fronts):
    port = int(fronts.resp.rpartition(":")[2])
    return {"type": "resp", "host": HOST, "port": port, "password": PASSWORD}


def new_engine(stack, model, *adapters):
    """With an LMCache server of its own, whose memory starts empty."""
    port = free_port()
    command = [
        *(sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", HOST, "--port", port),
        *("--l1-size-gb", 0.1, "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--supported-transfer-mode", "auto", "--disable-observability"),
        *(word for adapter in adapters for word in ("--l2-adapter", json.dumps(adapter))),
    ]
    stack.enter_context(running(command, port))
    extra = {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": port}
    config = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = extra
    return stack.enter_context(Engine(model, None, kv_transfer_config=config))


@pytest.mark.timeout(600)
def test_a_new_engine_hits_what_another_saved_and_what_was_imported(folder):
    model, files = save_checkpoint("llama", folder / "model"), folder / "fs"
    saved, imported = (prompt_of(CHUNKS * CHUNK_TOKENS + 9, seed) for seed in range(2))
    with serving(memory="64MiB", resp_password=PASSWORD) as fronts, ExitStack() as stack:
        fs_adapter = {"type": "fs", "base_path": str(files)}
        first = new_engine(stack, model, resp_adapter(fronts), fs_adapter)
        second = new_engine(stack, model, resp_adapter(fronts))
        computed = [first.generate(prompt) for prompt in (saved, imported)]
        assert [reply.cached for reply in computed] == [0, 0]
        eventually(
            lambda: fronts.memory("entries") == len(list(files.glob("*.data"))) == 2 * CHUNKS
        )

        def assert_hits(prompt, expected):
            hits = fronts.memory("hits")
            reply = second.generate(prompt)
            assert (reply.cached, fronts.memory("hits") - hits) == (CHUNKS * CHUNK_TOKENS, CHUNKS)
            assert reply.agrees_with(expected)

        assert_hits(saved, computed[0])
        assert fronts.server.memory.clear(None) == 2 * CHUNKS
        assert f"Imported {2 * CHUNKS} files" in import_lmcache(files, fronts.address).stdout
        assert_hits(imported, computed[1])

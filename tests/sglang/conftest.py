"""These tests need SGLang, which scripts/setup vllm installs beside .venv-vllm."""

import contextlib

import pytest

from benchmarks.sglang_pools import backend_for
from kvferry.bench.serving import serve


@pytest.fixture(scope="session")
def _store():
    with serve("--listen", "tcp://127.0.0.1:0", "--memory", "64MiB") as serving:
        yield serving.addresses[0]


@pytest.fixture
def settings(_store, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return {"store": _store, "namespace": folder.name}


@pytest.fixture
def attach(settings):
    with contextlib.ExitStack() as stack:

        def attach(pool, extra=None, **fields):
            backend = backend_for(pool, settings | (extra or {}), **fields)
            return stack.enter_context(contextlib.closing(backend))

        yield attach

"""Pages keep their released keys and bytes. See tests/formats/README.md."""

import contextlib

import pytest
import torch
from sglang.srt.runtime_context import get_context

import kvferry
import kvferry.engines.sglang
from benchmarks.sglang_pools import backend_for, slots_of
from tests.formats.pinned import expect_pinned_entries, set_package_version
from tests.sglang.support import KEYS, mamba, mha, mla

POOL_FACTORIES = {
    "page first": mha,
    "layer first": lambda: mha("layer_first"),
    "latent": mla,
    "mamba": mamba,
}


@pytest.mark.parametrize("name", POOL_FACTORIES)
def test_saved_page_matches_pinned_entry(name, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    set_package_version(monkeypatch, "sglang", "1.0.99")
    model_directory = folder / "model"
    model_directory.mkdir()
    (model_directory / "model.safetensors").write_bytes(b"weights")
    (model_directory / "config.json").write_text("{}")
    pool = POOL_FACTORIES[name]()
    page = pool.get_dummy_flat_data_page()
    page.view(torch.uint8).copy_(torch.arange(page.nbytes) % 251)
    pool.set_from_flat_data_page(0, page)
    with (
        kvferry.connect(memory="16MiB", namespace="sglang") as store,
        get_context().override_server_args(
            model_path=str(model_directory), hicache_storage_backend="dynamic"
        ),
        contextlib.closing(backend_for(pool, {"store": store.address})) as backend,
        expect_pinned_entries("sglang", name, store),
    ):
        assert backend.batch_set_v1(KEYS[:1], slots_of([0], pool)) == [True]

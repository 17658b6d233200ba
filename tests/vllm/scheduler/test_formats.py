"""A text model's entries keep their released keys and bytes. See tests/formats/README.md."""

import json
import struct

import pytest
import vllm

import kvferry.engines.vllm.connector  # noqa: F401 - set_package_version patches what it imports
from tests.formats.pinned import expect_pinned_entries, set_package_version
from tests.vllm.support import simulated
from tests.vllm.support.simulated import Plan

PINNED_FILE = f"vllm-{vllm.__version__.partition('+')[0]}"
PROMPT = list(range(3, 53))
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}
# CPU_ATTN is left out, since its page encoding names the host's instruction set.
PLANS = {
    "full attention": Plan(),
    "tensor and pipeline parallel": Plan(tp=2, cuts=(2,)),
    "latent": Plan(("latent",) * 2),
    "sliding window": Plan(("window", "full")),
    "chunked": Plan(("chunk", "full")),
    "mamba": Plan(("MAMBA2", "full")),
    "gated delta": Plan(("GDN_ATTN", "full")),
    "short convolution": Plan(("SHORT_CONV", "full")),
    "rocm": Plan(backend="ROCM_ATTN"),
    "whole pages": Plan(backend="FLASHINFER", is_nvfp4=True),
}


@pytest.fixture(scope="module")
def fixed_checkpoint(tmp_path_factory):
    """A checkpoint whose bytes depend on no library. Simulated workers do not load it."""
    directory = tmp_path_factory.mktemp("fixed-model")
    (directory / "config.json").write_text(json.dumps(CONFIG))
    header = b'{"model.norm.weight":{"dtype":"F32","shape":[128],"data_offsets":[0,512]}}'
    content = struct.pack("<Q", len(header)) + header + struct.pack("<128f", *range(128))
    (directory / "model.safetensors").write_bytes(content)
    return str(directory)


@pytest.fixture(autouse=True)
def _fix_version_and_kv_values(monkeypatch):
    set_package_version(monkeypatch, "transformers", "5.19.99")
    text_class = simulated._Text
    monkeypatch.setattr(simulated, "_Text", lambda request, seed: text_class(request, 0))


@pytest.mark.parametrize("name", PLANS)
def test_saved_entries_match_pinned_ones(start, store, fixed_checkpoint, name):
    with expect_pinned_entries(PINNED_FILE, name, store):
        engine = start(PLANS[name], checkpoint=fixed_checkpoint)
        engine.generate(PROMPT)
        engine.settle()


def test_salted_entries_match_pinned_ones(start, store, fixed_checkpoint):
    with expect_pinned_entries(PINNED_FILE, "salted", store):
        engine = start(checkpoint=fixed_checkpoint)
        engine.generate(PROMPT, cache_salt="tenant")
        engine.settle()

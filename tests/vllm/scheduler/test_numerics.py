"""vLLM's switches that change KV values are in the key, and every other one has been reviewed."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm.config
from vllm import envs
from vllm.platforms import current_platform

from kvferry.engines.vllm.numerics import (
    DEFAULT_VARIES,
    OPTION_DEFAULTS,
    VARIABLE_DEFAULTS,
    get_numerics_overrides,
)

REVIEWED_PATH = Path(__file__).with_name("reviewed_switches.txt")
CONFIG_CLASSES = {
    "attention_config": vllm.config.AttentionConfig,
    "cache_config": vllm.config.CacheConfig,
    "kernel_config": vllm.config.KernelConfig,
    "load_config": vllm.config.LoadConfig,
    "mamba_config": vllm.config.MambaConfig,
    "model_config": vllm.config.ModelConfig,
    "multimodal_config": vllm.config.MultiModalConfig,
    "speculative_config": vllm.config.SpeculativeConfig,
    "vllm_config": vllm.config.VllmConfig,
}


@pytest.fixture
def config(monkeypatch):
    for name in VARIABLE_DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    return SimpleNamespace(attention_config=vllm.config.AttentionConfig(), speculative_config=None)


def test_every_variable_and_option_of_this_release_has_been_reviewed():
    lines = REVIEWED_PATH.read_text().splitlines()
    reviewed = {name for line in lines if not line.startswith("#") for name in line.split()}
    names = {name.removeprefix("VLLM_") for name in envs.environment_variables}
    for config_class in CONFIG_CLASSES.values():
        names.update(field.name for field in dataclasses.fields(config_class))
    assert not names - reviewed, f"Follow the instructions in {REVIEWED_PATH.name}"


def test_the_listed_defaults_are_those_of_this_release(config):
    for name, default in VARIABLE_DEFAULTS.items():
        if default is not DEFAULT_VARIES:
            assert getattr(envs, name, default) == default, name
    for name, default in OPTION_DEFAULTS.items():
        section, option = name.split(".")
        defaults = {
            field.name: field.default for field in dataclasses.fields(CONFIG_CLASSES[section])
        }
        assert defaults.get(option, default) == default, name


def test_only_values_that_differ_from_the_default_count(config, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "1")
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "1")
    assert get_numerics_overrides(config) == {}
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    config.attention_config.indexer_kv_dtype = "mxfp4"
    assert get_numerics_overrides(config) == {
        "VLLM_USE_DEEP_GEMM_E8M0": False,
        "attention_config.indexer_kv_dtype": "mxfp4",
    }


def test_a_variable_counts_only_on_its_platform(config, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "INT4")
    assert get_numerics_overrides(config) == {}
    monkeypatch.setattr(current_platform, "is_rocm", lambda: True)
    assert get_numerics_overrides(config) == {"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4"}


def test_a_variable_counts_by_the_content_of_the_file_that_it_names(config, folder, monkeypatch):
    path = folder / "humming.json"
    path.write_text('{"dtype": "int4"}')
    monkeypatch.setenv("VLLM_HUMMING_ONLINE_QUANT_CONFIG", str(path))
    assert get_numerics_overrides(config) == {"VLLM_HUMMING_ONLINE_QUANT_CONFIG": {"dtype": "int4"}}

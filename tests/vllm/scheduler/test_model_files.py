"""Files other than the main weights and config.json that determine a model's KV."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.config import MultiModalConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from kvferry.engines.vllm.identity import UnidentifiedError, identify


@pytest.fixture(scope="module")
def base_config(checkpoint):
    arguments = EngineArgs(
        checkpoint, dtype="float32", enforce_eager=True, skip_tokenizer_init=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.triton_utils.HAS_TRITON", True)  # required, although no kernel runs
        return arguments.create_engine_config()


@pytest.fixture
def directory(checkpoint, folder):
    return Path(shutil.copytree(checkpoint, folder / "model"))


@pytest.fixture
def config(base_config, directory):
    config = copy.deepcopy(base_config)
    config.instance_id = ""  # with no start time, a test may rewrite files
    config.model_config.model = str(directory)
    return config


def is_in_identity(path, config, modules=()):
    """Return whether the identity depends on the content of the JSON file at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    identities = []
    for mean in 0.5, 0.1, 0.5:
        path.write_text(json.dumps({"image_mean": [mean] * 3}))
        identities.append(identify(config, modules))
    assert identities[0] == identities[2]
    return identities[0] != identities[1]


@pytest.mark.parametrize(
    "name",
    [
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
        "audio_tokenizer/model.safetensors",
    ],
)
def test_media_files_count_only_if_the_model_accepts_media(config, directory, name):
    assert not is_in_identity(directory / name, config)
    config.model_config.multimodal_config = MultiModalConfig(language_model_only=True)
    assert not is_in_identity(directory / name, config)
    config.model_config.multimodal_config = MultiModalConfig()
    assert is_in_identity(directory / name, config)


def test_media_options_count(config):
    identities = set()
    for options in (
        {"mm_device_do_normalize": True},
        {"mm_device_do_normalize": False},
        {"mm_device_do_normalize": True, "mm_processor_kwargs": {"use_audio_in_video": True}},
    ):
        config.model_config.multimodal_config = MultiModalConfig(**options)
        identities.add(identify(config))
    assert len(identities) == 3


def test_files_that_options_name_count_by_content(config, folder):
    config.model_config.multimodal_config = MultiModalConfig()
    config.model_config.multimodal_config.mm_encoder_fp8_scale_path = str(folder / "scales.json")
    assert is_in_identity(folder / "scales.json", config)
    config.model_config.hf_overrides = {"quantization_config_file": str(folder / "torchao.json")}
    assert is_in_identity(folder / "torchao.json", config)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "model.safetensors"),
        ({}, "config.json"),
        ({"subfolder": "whisper"}, "whisper/model.safetensors"),
        ({"allow_patterns_overrides": ["head.pt"]}, "head.pt"),
    ],
)
def test_secondary_weights_count(config, checkpoint, folder, options, name):
    secondary = shutil.copytree(checkpoint, folder / "secondary")
    source = DefaultModelLoader.Source(str(secondary), revision=None, **options)
    assert is_in_identity(secondary / name, config, [SimpleNamespace(secondary_weights=[source])])


def test_secondary_weights_that_are_missing_disable_the_cache(config, folder):
    source = DefaultModelLoader.Source(str(folder), revision=None)
    with pytest.raises(UnidentifiedError, match="there are no weights in"):
        identify(config, [SimpleNamespace(secondary_weights=[source])])


def test_a_model_with_its_own_file_patterns_is_identified_by_those_files(config, directory):
    module = SimpleNamespace(allow_patterns_overrides=["[tv]*er/*.safetensors"])
    assert is_in_identity(directory / "transformer/shard.safetensors", config, [module])
    assert not is_in_identity(directory / "model.safetensors", config, [module])


def test_a_file_that_only_a_draft_model_reads_counts_only_with_one(config, directory):
    assert not is_in_identity(directory / "mask_embedding.pt", config)
    config.speculative_config = SimpleNamespace(
        method="dflash",
        target_model_config=config.model_config,
        draft_model_config=copy.copy(config.model_config),
        draft_load_config=None,
    )
    assert is_in_identity(directory / "mask_embedding.pt", config)


def test_a_modelscope_name_is_not_resolved_in_the_hugging_face_cache(config, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    identify(config)
    config.model_config.model = "owner/model"
    with pytest.raises(UnidentifiedError, match="owner/model was downloaded from ModelScope"):
        identify(config)

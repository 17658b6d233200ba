"""What the plugin does to the configuration of an engine that names the connector."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import vllm
from vllm import envs
from vllm.config import KVTransferConfig, MultiModalConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.renderers import online_renderer

from tests.vllm.support.configs import create_multi_config

README_CONFIG = {"kv_connector": "KVFerryConnector", "kv_role": "kv_both"}
NIXL_CONFIG = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def create_engine_config(model, transfer, **arguments):
    arguments |= {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    transfer_config = transfer and KVTransferConfig(**transfer)
    engine_arguments = EngineArgs(model=model, kv_transfer_config=transfer_config, **arguments)
    with patch("vllm.triton_utils.HAS_TRITON", True):
        return engine_arguments.create_engine_config()


@pytest.fixture(autouse=True)
def _restore_environment():
    with patch.dict(os.environ):
        os.environ.pop("VLLM_COMPUTE_NANS_IN_LOGITS", None)
        yield


def test_the_name_and_a_role_are_enough(checkpoint):
    create_engine_config(checkpoint, None)
    assert not envs.VLLM_COMPUTE_NANS_IN_LOGITS
    config = create_engine_config(checkpoint, README_CONFIG)
    assert config.kv_transfer_config.kv_load_failure_policy == "recompute"
    assert envs.VLLM_COMPUTE_NANS_IN_LOGITS


def test_two_connectors_are_refused_before_the_weights_load(checkpoint):
    with pytest.raises(ValueError, match="KVFerryConnector 2 times"):
        create_engine_config(checkpoint, create_multi_config(README_CONFIG, README_CONFIG))


@pytest.mark.parametrize(
    ("transfer", "is_enabled_by_operator", "expected"),
    [
        (README_CONFIG, False, False),
        (create_multi_config(README_CONFIG), False, False),
        (README_CONFIG, True, True),
        (NIXL_CONFIG, False, True),
        (create_multi_config(NIXL_CONFIG, README_CONFIG), False, True),
    ],
)
def test_the_connector_does_not_enable_embedding_inputs(
    checkpoint, transfer, is_enabled_by_operator, expected
):
    config = create_engine_config(checkpoint, None)
    multimodal_config = config.model_config.multimodal_config = MultiModalConfig(
        enable_mm_embeds=is_enabled_by_operator
    )
    config.kv_transfer_config = KVTransferConfig(**transfer)
    config._resolve_mm_embedding_inputs()
    assert multimodal_config.enable_mm_embeds == expected
    assert multimodal_config.allow_missing_mm_embeddings == expected


def test_a_client_cannot_replace_the_chat_template(checkpoint):
    accepts_ids = getattr(online_renderer, "_has_prompt_token_id_reuse_connector", None)
    if accepts_ids is None:  # this release accepts the ids with no connector too
        assert vllm.__version__.startswith("0.32")
        return
    config = create_engine_config(checkpoint, README_CONFIG)
    assert not accepts_ids(SimpleNamespace(config=config))
    config.kv_transfer_config = KVTransferConfig(**NIXL_CONFIG)
    assert accepts_ids(SimpleNamespace(config=config))


def test_secrets_are_not_in_the_arguments_that_vllm_logs(checkpoint):
    settings = {"token": "new-secret", "old_token": "old-secret", "namespace": "team-a"}
    transfer = README_CONFIG | {"kv_connector_extra_config": settings}
    for fields in transfer, create_multi_config(NIXL_CONFIG, transfer):
        arguments = EngineArgs(model=checkpoint, kv_transfer_config=KVTransferConfig(**fields))
        text = str(vars(arguments))
        assert "team-a" in text
        assert "secret" not in text
    assert settings["token"] == "new-secret"


def test_settings_reach_ray_actors(checkpoint, monkeypatch):
    EngineArgs(model=checkpoint)  # it loads the plugins
    monkeypatch.setenv("KVFERRY_TOKEN", "secret")
    monkeypatch.setenv("KVFERRY_ADVERTISE_HOST", "host-0")
    names = {name for name in get_env_vars_to_copy() if name.startswith("KVFERRY_")}
    assert names == {"KVFERRY_TOKEN"}

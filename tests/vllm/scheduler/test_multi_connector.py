"""The connector as a child of vLLM's MultiConnector."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

from benchmarks.vllm_servers import kvferry_config
from kvferry.engines.vllm.siblings import STORE_ONLY_CONNECTORS
from kvferry.errors import SettingsError
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.configs import create_multi_config

PROMPT = prompt_of(100)


@dataclass
class SiblingHandshake(base.KVConnectorHandshakeMetadata):
    pass


class HandoffSibling(base.KVConnectorBase_V1, base.SupportsHMA):
    """It shakes hands and replies as NixlConnector does, and moves nothing."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.handshakes = None

    def get_handshake_metadata(self):
        return SiblingHandshake()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.handshakes = metadata

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"do_remote_prefill": True, "do_remote_decode": False} if is_prefill else None

    def _ignore_call(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore_call
    update_state_after_alloc = _ignore_call


SIBLING = {
    "kv_connector": "HandoffSibling",
    "kv_role": "kv_both",
    "kv_connector_module_path": __name__,
}


@pytest.fixture
def start_multi(start):
    def start_with_children(*children, **options):
        transfer_config = KVTransferConfig(**create_multi_config(*children))

        def set_transfer_config(config):
            config.kv_transfer_config = transfer_config

        return start(configure=set_transfer_config, **options)

    return start_with_children


def test_without_a_handoff_sibling_it_hands_off_and_saves(start, start_multi, store, address):
    engine, plain = start_multi(kvferry_config(store=address)), start()
    assert engine.scheduler.recompute_kv_load_failures
    assert engine.generate(PROMPT, 2, plain.prefill(PROMPT)).loaded == 99
    other_prompt = prompt_of(100, seed=1)
    params = engine.prefill(other_prompt)
    engine.settle()
    assert start().generate(other_prompt).loaded == 96
    assert plain.generate(other_prompt, 2, params).loaded == 99


def test_the_front_end_can_read_its_statistics(start_multi, store, address):
    engine = start_multi(kvferry_config(store=address))
    engine.generate(PROMPT)
    statistics_logger, lines = KVConnectorLogging(engine.core.vllm_config.kv_transfer_config), []
    statistics_logger.observe(engine.stats[0])
    statistics_logger.log(lambda text, *arguments: lines.append(text % arguments))
    assert "'Prompt tokens': 100" in lines[0]


@pytest.mark.parametrize("sibling_index", [0, 1])
def test_a_sibling_does_the_hand_off_and_kvferry_keeps_the_store(
    start_multi, store, address, sibling_index
):
    children = [kvferry_config(store=address)]
    children.insert(sibling_index, SIBLING)
    prefill, decode = start_multi(*children), start_multi(*children)
    assert prefill.connector._connectors[sibling_index].handshakes == {(0, 0): SiblingHandshake()}
    params = prefill.prefill(PROMPT)
    assert "kvferry_ticket" not in params
    prefill.forget()
    assert decode.generate(PROMPT, 2, params).loaded == 0  # the store must not outbid the sibling
    assert prefill.generate(PROMPT).loaded == 96


@pytest.mark.parametrize(("prefill_options", "saved_tokens"), [({}, 128), ({"kv_dtype": "fp8"}, 0)])
def test_a_siblings_hand_off_is_saved_only_if_both_engines_have_the_same_keys(
    start, start_multi, store, address, prefill_options, saved_tokens
):
    children = SIBLING, kvferry_config(store=address)
    params = start_multi(*children, **prefill_options).prefill(PROMPT)
    decode = start_multi(*children)
    text = PROMPT + decode.generate(PROMPT, 40, params).tokens
    decode.settle()
    assert start().generate(text).loaded == saved_tokens


def test_two_kvferry_connectors_are_refused(start_multi, address):
    child = kvferry_config(store=address)
    with pytest.raises(SettingsError, match="KVFerryConnector 2 times"):
        start_multi(child, create_multi_config(child))


def test_no_connector_that_is_listed_as_a_store_answers_a_prefill_request():
    connector_directory = Path(base.__file__).parent
    handoff_modules = {
        path.relative_to(connector_directory).parts[0].removesuffix(".py")
        for path in connector_directory.rglob("*.py")
        if "do_remote_prefill" in path.read_text()
    }
    assert "nixl" in handoff_modules
    for name in STORE_ONLY_CONNECTORS & KVConnectorFactory._registry.keys():
        module_path = inspect.getclosurevars(KVConnectorFactory._registry[name]).nonlocals
        submodules = module_path["module_path"].partition(".v1.")[2]
        assert submodules.split(".")[0] not in handoff_modules or "mooncake.store" in submodules

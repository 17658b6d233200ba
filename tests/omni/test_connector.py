"""vLLM-Omni's real plugin loader, factory, serializer and chunk adapter."""

import contextlib
import multiprocessing
import os
import signal
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from vllm import SamplingParams
from vllm.outputs import CompletionOutput
from vllm.plugins import load_plugins_by_group
from vllm.v1.request import Request, RequestStatus
from vllm_omni.data_entry_keys import CodesStruct, OmniPayloadStruct
from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.transfer_adapter.chunk_transfer_adapter import (
    OmniChunkTransferAdapter,
)
from vllm_omni.distributed.omni_connectors.utils.config import ConnectorSpec
from vllm_omni.distributed.omni_connectors.utils.initialization import load_omni_transfer_config
from vllm_omni.plugins import load_omni_general_plugins

from kvferry.telemetry.step_report import merge_dir
from kvferry.telemetry.steps import StepStats
from tests.support.waiting import at_most, eventually, resources

NAME = "KVFerryConnector"
load_omni_general_plugins()


@pytest.fixture
def stage(folder):
    with contextlib.ExitStack() as stack:

        def stage(number, **extra):
            extra = {"stage_id": number, "namespace": folder.name, "memory": "16MiB"} | extra
            connector = OmniConnectorFactory.create_connector(ConnectorSpec(NAME, extra))
            return stack.enter_context(connector)

        yield stage


@pytest.mark.parametrize("group", ["vllm.general_plugins", "vllm_omni.general_plugins"])
def test_either_kind_of_plugin_registers_it(monkeypatch, group):
    monkeypatch.delitem(OmniConnectorFactory._registry, NAME)
    for _ in range(2):
        load_plugins_by_group(group)["kvferry"]()
    assert NAME in OmniConnectorFactory.list_registered_connectors()


def plain(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def test_payloads_arrive_as_through_their_own_serializer(stage):
    sender, receiver = stage(0), stage(1)
    grid = torch.arange(24.0).reshape(4, 6)
    for payload in [
        *(None, b"raw", "text", {"nested": [1, (2.5, {3: "x"})]}),
        [grid, grid.T, grid[1:, ::2], grid[2], grid[0, 1], grid[:1].expand(3, 6)],
        [grid.bfloat16(), grid > 3, grid.clone().requires_grad_(), torch.empty(0, 3)],
        {"large": torch.rand(300, 300), "flag": torch.tensor(True)},
        [grid.numpy(), grid.numpy().T, np.empty((0, 2)), np.array(["a", "bc"]), np.array(3)],
        Image.new("RGB", (3, 2), "red"),
        CompletionOutput(0, "hi", [1, 2], None, None),
        OmniPayloadStruct(codes=CodesStruct(audio=grid.long())),
    ]:
        sent, size, metadata = sender.put("0", "1", "key", payload)
        assert sent
        assert receiver.get("1", "2", "key") is None
        value, received_size = receiver.get("0", "1", "key", metadata)
        assert plain(value) == plain(sender.deserialize_obj(sender.serialize_obj(payload)))
        assert received_size == size
        assert receiver.get("0", "1", "key") is None


def test_a_chunk_is_a_copy_and_keeps_no_tensor_alive(stage):
    sender, receiver, tensor = stage(0), stage(1), torch.tensor([1 + 2j]).conj()
    assert sender.put("0", "1", "conjugate", tensor)[0]
    assert receiver.get("0", "1", "conjugate")[0].tolist() == [1 - 2j]
    tensor = torch.ones(4)
    sender.put("0", "1", "a", tensor)
    alive = weakref.ref(tensor.zero_())
    del tensor
    assert alive() is None
    value, _ = receiver.get("0", "1", "a")
    sender.put("0", "1", "b", torch.zeros(4))
    assert value.tolist() == [1] * 4


def test_a_put_that_cannot_succeed_says_so_and_evicts_nothing(stage, caplog):
    sender, receiver = stage(0, timeout_s=0.05), stage(1)
    assert sender.put("0", "1", "first", torch.ones(3 << 20))[0]
    for payload in torch.ones(3 << 20), torch.ones(5 << 20), object(), torch.ones(2).to_sparse():
        assert sender.put("0", "1", "second", payload) == (False, 0, None)
    assert "Unread chunks leave the edge from stage 0 to stage 1 no gap" in caplog.text
    assert receiver.put("1", "2", "onward", torch.ones(3 << 20))[0]  # each edge has its own budget
    assert receiver.get_with_deadline("0", "1", "first", deadline=time.monotonic() - 1) is None
    assert receiver.get_with_deadline("0", "1", "first", deadline=float("inf"))[0].all()
    assert sender.health()["failed_puts"] == 4


def test_cleanup_by_request_or_key_spares_requests_with_similar_ids(stage):
    sender, receiver = stage(0), stage(1)
    keys = {"a", "a_0_0", "a_0_1", "a_0_0_0_0", "ab_0_0", "a_1_0_0"}
    for key in keys:
        sender.put("0", "1", key, 1)
    for connector, name, gone in (sender, "a_0_0", {"a_0_0"}), (receiver, "a", {"a", "a_0_1"}):
        connector.cleanup(name)
        keys -= gone
        assert sender.health()["edges"]["0->1"]["chunks"] == len(keys)
        assert all(receiver.waited_ms("0", "1", key) is not None for key in keys)


def test_waiting_time_is_known_by_key_and_in_the_step_statistics(stage, folder, monkeypatch):
    monkeypatch.setenv("KVFERRY_STEP_STATS_DIR", str(folder / "steps"))
    sender, receiver = stage(0), stage(1)
    sender.put("0", "1", "key", 1)
    time.sleep(0.03)
    waited = receiver.waited_ms("0", "1", "key")
    receiver.get("0", "1", "key")
    assert receiver.waited_ms("0", "1", "key") is None
    StepStats("stage1").flush()
    counter = merge_dir(folder / "steps")["roles"]["stage1"]["chunk.wait_ms"]
    assert counter["count"] == 1
    assert counter["max_ms"] >= waited >= 30


def test_a_stage_that_dies_leaves_its_chunks_until_their_deadline_and_nothing_else(stage):
    def send_and_die():
        sender = stage(0, ttl_s=1)
        for key in "read", "unread":
            sender.put("0", "1", key, b"x" * 1000)
        os.kill(os.getpid(), signal.SIGKILL)

    baseline, files, receiver = resources(), set(Path("/dev/shm").iterdir()), stage(1)
    child = multiprocessing.get_context("fork").Process(target=send_and_die)
    child.start()
    child.join()
    child.close()
    assert receiver.get("0", "1", "read")[0] == b"x" * 1000
    eventually(lambda: receiver.health()["edges"]["0->1"]["used_bytes"] == 0)
    assert receiver.health()["edges"]["0->1"]["expired"] == 1
    receiver.close()
    receiver.close()
    assert receiver.get("0", "1", "unread") is None
    eventually(lambda: at_most(baseline))
    assert not [path for path in set(Path("/dev/shm").iterdir()) - files if "read" in path.name]


def test_the_docs_yaml_works_and_a_misspelt_setting_does_not(stage):
    page = (Path(__file__).parents[2] / "docs/vllm-omni.md").read_text()
    config = yaml.safe_load(page.split("```yaml")[1].split("```")[0])
    spec = load_omni_transfer_config(config_dict=config).connectors["0", "1"]
    assert spec.name == NAME
    assert stage(1, **spec.extra).config["codec_chunk_frames"] == 25
    with pytest.raises(ValueError, match="Did you mean 'memory'"):
        stage(0, memroy="1GiB")
    with pytest.raises(ValueError, match="does not fit"):
        stage(0, memory="1000TiB")


@pytest.fixture
def adapters(folder):
    def adapter(number):
        model = SimpleNamespace(
            stage_id=number,
            stage_connector_config={"name": NAME, "extra": {"namespace": folder.name}},
            worker_type="generation",
            max_model_len=100,
        )
        scheduler = SimpleNamespace(max_num_seqs=4)
        return OmniChunkTransferAdapter(
            SimpleNamespace(model_config=model, scheduler_config=scheduler)
        )

    def to_payload(multimodal_output, **_):
        return OmniPayloadStruct(codes=CodesStruct(audio=multimodal_output["codes"]))

    sender, receiver = adapter(0), adapter(1)
    sender.custom_process_next_stage_input_func = to_payload
    yield sender, receiver
    for each in sender, receiver:
        each.shutdown()


def request_of(name):
    request = Request(name, [1], SamplingParams(max_tokens=9), None)
    request.external_req_id = "external"
    return request


def test_their_adapters_stream_a_request(adapters):
    (sender, receiver), upstream, downstream = adapters, request_of("up"), request_of("down")
    for number in range(3):
        if number == 2:
            upstream.status = RequestStatus.FINISHED_STOPPED
        sender.save_async({"codes": torch.arange(5) + number}, upstream)
    for number in range(3):
        receiver.load_async(downstream)
        eventually(lambda: not receiver._registered_load_entries)
        assert downstream.prompt_token_ids == list(range(number, number + 5))
    assert "down" in receiver.upstream_exhausted_requests


def test_their_adapter_cleans_up_after_an_abort(adapters):
    (sender, receiver), request = adapters, request_of("up")
    for _ in range(3):
        sender.save_async({"codes": torch.arange(5)}, request)
    eventually(lambda: receiver.connector.health()["edges"]["0->1"]["chunks"] == 3)
    sender.cleanup_sender("external")
    eventually(lambda: receiver.connector.health()["edges"]["0->1"]["chunks"] == 0)


def test_an_abort_after_the_last_chunk_was_sent_frees_the_edge_too(adapters):
    (sender, receiver), upstream, downstream = adapters, request_of("up"), request_of("down")
    upstream.status = RequestStatus.FINISHED_STOPPED
    sender.save_async({"codes": torch.arange(5)}, upstream)
    assert sender.connector.put("0", "1", "omni_0_to_1_kv_cache_external", [1])[0]
    assert sender.connector.put("0", "1", "other_0_0", [1])[0]
    eventually(lambda: receiver.connector.health()["edges"]["0->1"]["chunks"] == 3)
    receiver.finish_requests("down", RequestStatus.FINISHED_ABORTED, {"down": downstream})
    assert receiver.connector.health()["edges"]["0->1"]["chunks"] == 1

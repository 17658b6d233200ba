"""PrefixCache on a model that is not where torch puts tensors by default."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvferry
from kvferry.engines.transformers import PrefixCache
from tests.support.gpus import needs_cuda
from tests.support.models import joined, prompt, reused_exactly, run, tiny_hybrid, tiny_model

pytestmark = pytest.mark.slow

MODELS = {
    "llama": tiny_model,
    "window": lambda: tiny_hybrid("gemma2"),
    "state": lambda: tiny_hybrid("lfm2"),
}
each_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture
def store():
    with kvferry.connect(memory="32MiB") as client:
        yield client


@needs_cuda
@each_model
def test_the_store_and_a_hand_off_on_cuda(store, kind):
    model, ids = MODELS[kind]().cuda(), prompt(100).cuda()
    with PrefixCache(model, store) as cache:
        assert reused_exactly(cache, ids) == 0
        assert reused_exactly(cache, joined(ids, prompt(9, 1).cuda())) >= 96
        other = prompt(70, seed=2).cuda()
        offer = cache.prefill(other, on_offer=lambda _: None)
        assert (reused_exactly(cache, other, offer.ticket), cache.last.link) == (69, "cuda-ipc")
        model.get_input_embeddings().weight.data[3, 5] += 1
        assert reused_exactly(cache, ids) == 0


@needs_cuda
def test_a_copy_does_not_disturb_the_capture_of_a_graph(store):
    rows, value = torch.ones(4, 1 << 20, device="cuda"), torch.zeros(1, device="cuda")
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        target = torch.zeros_like(rows)
        offer = owner.offer(owner.register(rows), range(4), ready_layers=0)
        transfer = reader.pull(offer.ticket, reader.register(target), range(4))
        stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            value += 1
            with torch.cuda.stream(stream):
                offer.ready()
            transfer.wait(30)
    graph.replay()
    assert (value.item(), target.min().item()) == (1, 1)


class DefaultDeviceWatch(TorchFunctionMode):
    """Notes where kvferry makes a tensor without saying on which device."""

    def __init__(self):
        super().__init__()
        self.named, self.unnamed = 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        is_ours = caller.f_globals["__name__"].startswith("kvferry.")
        if is_ours and func in (torch.arange, torch.empty, torch.ones, torch.tensor, torch.zeros):
            self.named += "device" in (kwargs or {})
            self.unnamed += [] if "device" in (kwargs or {}) else [caller.f_code.co_qualname]
        return func(*args, **kwargs or {})


@each_model
def test_no_tensor_is_made_on_the_default_device(store, kind):
    model, ids, other = MODELS[kind](), prompt(100), prompt(70, seed=2)
    with DefaultDeviceWatch() as watch, PrefixCache(model, store) as cache:
        run(cache, ids)
        run(cache, joined(ids[:, :70], prompt(9, 1)), num_beams=2)
        run(cache, other, ticket=cache.prefill(other, on_offer=lambda _: None).ticket)
    assert (watch.named > 0, watch.unnamed) == (True, [])

"""`WeightWatch` notices a write to any weight, but not vLLM's own relocation of weights."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.model_executor.offloader import base as offloader_base
from vllm.model_executor.offloader.prefetch import _CpuParamOffloader

from kvferry.engines.vllm.weights import WeightWatch

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
EXPERT_COUNT = 96
TENSOR_FACTORIES = {
    "scalar": lambda: torch.tensor(1.0),
    "matrix": lambda: torch.ones(300, 70, dtype=torch.bfloat16),
    "transposed": lambda: torch.ones(300, 70).t(),
    "transposed-fp8": lambda: torch.ones(300, 70).to(torch.float8_e4m3fn).t(),
    "padded": lambda: torch.ones(300, 128)[:, :70],
    "experts": lambda: torch.ones(EXPERT_COUNT, 16, 8),
    "transposed-experts": lambda: torch.ones(EXPERT_COUNT, 16, 8).transpose(1, 2),
}


def create_module(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def create_watch(model):
    return WeightWatch(Mock(get_model=lambda: model, get_draft_model=lambda: None))


def is_unchanged(watch):
    get_result = watch.check()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return get_result()


@pytest.fixture(params=DEVICES)
def default_device(request):
    with torch.device(request.param):
        yield


@pytest.mark.parametrize("kind", TENSOR_FACTORIES)
def test_a_write_to_a_tensor_of_any_layout_is_noticed(default_device, kind):
    model = create_module(**{name: create() for name, create in TENSOR_FACTORIES.items()})
    watch = create_watch(model)
    assert is_unchanged(watch)
    model.get_parameter(kind).data.fill_(2)
    assert not is_unchanged(watch)


def test_a_write_to_any_single_expert_is_noticed(default_device):
    model = create_module(experts=TENSOR_FACTORIES["transposed-experts"]())
    for expert in model.experts.data:
        watch = create_watch(model)
        expert.zero_()
        assert not is_unchanged(watch)


def test_a_write_to_padding_is_ignored(default_device):
    padded = torch.ones(300, 128)
    watch = create_watch(create_module(weight=padded[:, :70]))
    padded[:, 70:] = 0
    assert is_unchanged(watch)


@pytest.mark.parametrize("change", ["replace", "free"])
def test_replaced_or_freed_memory_is_noticed(default_device, change):
    model = create_module(weight=torch.ones(1 << 20))
    watch = create_watch(model)
    if change == "replace":
        model.weight.data = torch.zeros(1 << 20)
    else:
        model.weight.untyped_storage().resize_(0)
    assert not is_unchanged(watch)


def test_tensors_without_memory_are_ignored_and_wrapped_ones_are_sampled():
    freed, inner = torch.ones(8), torch.ones(8)
    model = create_module(
        empty=torch.ones(0),
        meta=torch.ones(8, device="meta"),
        freed=freed,
        wrapped=TwoTensor(torch.ones(8), inner),
    )
    freed.untyped_storage().resize_(0)
    watch = create_watch(model)
    assert is_unchanged(watch)
    inner.zero_()
    assert not is_unchanged(watch)


def test_expert_load_balancing_is_not_a_change():
    model = create_module(norm=torch.ones(8))
    model.experts = create_module(
        w13_weight=torch.ones(4, 8, 8), w13_bias=torch.ones(4, 8), w13_weight_scale_2=torch.ones(4)
    )
    model.experts.local_num_experts = 4
    model.moe_layers = [
        Mock(get_expert_weights=lambda: RoutedExperts.get_expert_weights(model.experts))
    ]
    MixtureOfExperts.set_eplb_state(model, None, None, None)
    watch = create_watch(model)
    for tensor in model.expert_weights[0]:
        tensor.data.fill_(2)  # as if every expert came from another rank
    assert is_unchanged(watch)
    model.norm.data.zero_()
    assert not is_unchanged(watch)


def test_prefetch_offloading_is_not_a_change(monkeypatch):
    model = torch.nn.ModuleList(create_module(weight=torch.full((8, 8), n)) for n in (1.0, 2.0))
    staging_buffer = torch.zeros(8, 8)
    offloaders = [_CpuParamOffloader(layer, "weight") for layer in model]
    for offloader in offloaders:
        offloader.assign_static_buffer(staging_buffer)
    # The classes that hold these need CUDA streams.
    layers = [SimpleNamespace(_param_offloaders={"weight": offloader}) for offloader in offloaders]
    monkeypatch.setattr(offloader_base, "_instance", SimpleNamespace(module_offloaders=layers))
    watch = create_watch(model)
    for offloader in offloaders:
        staging_buffer.copy_(offloader._cpu_storage)
        assert is_unchanged(watch)
    offloaders[0]._cpu_storage.zero_()
    assert not is_unchanged(watch)


def test_a_check_gathers_all_tensors_at_once_and_reads_no_result(default_device):
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    operators = []
    watch = create_watch(create_module(**{f"weight{n}": torch.ones(4) for n in range(1000)}))
    with OperatorRecorder():
        watch.check()
    assert operators in (["take", "ne", "any"], ["take", "ne", "any", "_to_copy"])

"""Noticing that a worker's weights or adapters are no longer those that its keys name."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.offloader import get_offloader

from kvferry.engines.vllm.identity import adapter_digest, adapter_folder
from kvferry.engines.vllm.messages import Adapter
from kvferry.engines.vllm.modules import call_before, models_of
from kvferry.engines.vllm.tensor_samples import TensorSamples

_WRITERS = "apply_model", "load_model", "reload_weights", "reset_weights", "start_weight_update"
_DISCARDS_WEIGHTS = 2  # a level of sleep


class WeightWatch:
    """vLLM does not tell a connector of an update, so this watches each way to make one.

    A sample of every tensor also catches code that writes to them directly.
    """

    def __init__(self, worker: Any) -> None:
        self._has_changed = self._alarm = False
        for method in _WRITERS:
            call_before(worker, method, self._note_change)
        call_before(worker, "sleep", self._note_sleep)
        models = models_of(worker)
        for model in filter(lambda model: hasattr(model, "load_weights"), models):
            call_before(model, "load_weights", self._note_change)
        self._samples = TensorSamples(_iterate_constant_weights(models))

    def check(self) -> Callable[[], bool]:
        """Whether they are unchanged. On a GPU, ask only when the work queued so far has run."""
        self._has_changed |= self._samples.has_moved()
        differences = [] if self._has_changed else self._samples.enqueue_comparison()

        def is_unchanged() -> bool:
            if self._has_changed or any(differences):
                self._has_changed = self._alarm = True
            return not self._has_changed

        return is_unchanged

    def take_alarm(self) -> bool:
        """Whether a check has failed since the last call."""
        if alarm := self._alarm:
            self._alarm = False
        return alarm

    def _note_change(self, *_: Any, **__: Any) -> None:
        self._has_changed = True

    def _note_sleep(self, level: int = 1) -> None:
        self._has_changed |= level >= _DISCARDS_WEIGHTS


def _iterate_constant_weights(models: list[torch.nn.Module]) -> Iterator[torch.Tensor]:
    """Yield the weight tensors of `models` that vLLM itself never overwrites while it serves."""
    modules = [module for model in models for module in model.modules()]
    rebalanced_addresses = _find_rebalanced_addresses(modules)
    # Prefetch offloading points the parameters of several layers at one staging buffer, and fills
    # it from their copies in host memory.
    host_copies = {
        id(offloader._param): offloader._cpu_storage
        for module_offloader in getattr(get_offloader(), "module_offloaders", ())
        for offloader in module_offloader._param_offloaders.values()
    }
    for module in modules:
        parameters = list(module.parameters(recurse=False))
        addresses = (parameter.data_ptr() for parameter in parameters)
        if rebalanced_addresses and not rebalanced_addresses.isdisjoint(addresses):
            continue
        for parameter in parameters:
            yield host_copies.get(id(parameter), parameter)


def _find_rebalanced_addresses(modules: list[torch.nn.Module]) -> set[int]:
    """Return the addresses of the tensors whose experts EPLB exchanges between ranks.

    vLLM lists them by layer in a model's `expert_weights`, and only if EPLB is enabled.
    """
    addresses: set[int] = set()
    for module in modules:
        layers = getattr(module, "expert_weights", None)
        if isinstance(layers, list):
            addresses.update(tensor.data_ptr() for layer in layers for tensor in layer)
    return addresses - {0}


class AdapterWatch:
    """Knows what each adapter held when it was loaded. Its folder may hold something else now."""

    def __init__(self, worker: Any) -> None:
        self._latest: dict[int, bytes | None] = {}
        self._ever: dict[object, set[bytes | None]] = {}
        if manager := getattr(worker.model_runner, "lora_manager", None):
            self._load, manager._load_adapter = manager._load_adapter, self._load_and_note

    def may_load(self, adapter: Adapter) -> bool:
        return self._latest.get(adapter.number, adapter.digest) == adapter.digest

    def may_share(self, adapter: Adapter) -> bool:
        """vLLM's own cache goes by name and path, so after a reload its blocks may be of either."""
        aliases = adapter.number, (adapter.name, adapter.path)
        return all(self._ever.get(alias) == {adapter.digest} for alias in aliases)

    def _load_and_note(self, request: Any) -> Any:
        before = _digest_or_none(request)
        loaded = self._load(request)
        digest = before if before == _digest_or_none(request) else None
        self._latest[request.lora_int_id] = digest
        for alias in request.lora_int_id, (request.lora_name, request.lora_path):
            self._ever.setdefault(alias, set()).add(digest)
        return loaded


def _digest_or_none(request: Any) -> bytes | None:
    try:
        return adapter_digest(request, adapter_folder(request.lora_path))
    except OSError:
        return None

"""Detecting writes to thousands of tensors with one gather on each device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

_MIN_SAMPLE_ELEMENTS = 64
_MAX_SAMPLE_ELEMENTS = 512


class TensorSamples:
    """A sample of the bytes of each tensor, taken at construction.

    Tensors may have any dtype, strides and device. Those without memory are ignored.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [inner for tensor in tensors for inner in _iterate_dense_tensors(tensor)]
        self._addresses = self._get_addresses()
        tensors_by_device = defaultdict(list)
        for tensor in self._tensors:
            tensors_by_device[tensor.device].append(tensor)
        self._device_samples = [_DeviceSample(group) for group in tensors_by_device.values()]

    def has_moved(self) -> bool:
        """Return whether the memory of any tensor was replaced or freed."""
        return self._get_addresses() != self._addresses

    def enqueue_comparison(self) -> list[torch.Tensor]:
        """Return a host flag for each device, which is true if a sampled byte has changed.

        This does not synchronize: a flag is valid once its device's current stream has run the
        work queued so far. The caller must first check that `has_moved` is false.
        """
        return [sample.enqueue_comparison() for sample in self._device_samples]

    def _get_addresses(self) -> list[int]:
        # vLLM's parameter classes define `__torch_function__`, which would run for each tensor.
        with torch._C.DisableTorchFunctionSubclass():
            return list(map(torch.Tensor.data_ptr, self._tensors))


class _DeviceSample:
    """The sampled bytes of the tensors on one device."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        device = tensors[0].device
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # keeps them allocated
        generator = np.random.default_rng(0)
        addresses = np.concatenate([_choose_addresses(tensor, generator) for tensor in tensors])
        start = int(addresses.min())
        nbytes = int(addresses.max()) + 1 - start
        # This view spans all the allocations and the unmapped gaps between them. Only `_offsets`
        # may be read from it.
        storage = torch._C._construct_storage_from_data_pointer(start, device, nbytes)
        self._address_range = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        self._offsets = torch.from_numpy(addresses - start).to(device)
        self._expected = self._address_range.take(self._offsets)

    def enqueue_comparison(self) -> torch.Tensor:
        differences = self._address_range.take(self._offsets) != self._expected
        return differences.any().to("cpu", non_blocking=True)


def _iterate_dense_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the strided tensors that hold the data of `tensor`, which may be a wrapper subclass."""
    if hasattr(tensor, "__tensor_flatten__"):  # as for torchao's quantized weights
        names, _ = tensor.__tensor_flatten__()
        for name in names:
            yield from _iterate_dense_tensors(getattr(tensor, name))
    elif tensor.layout == torch.strided and tensor.numel() and _has_memory(tensor):
        yield tensor


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.untyped_storage().data_ptr() != 0  # it is 0 for meta and freed storage
    except RuntimeError:  # a wrapper subclass has no valid storage
        return False


def _choose_addresses(tensor: torch.Tensor, generator: np.random.Generator) -> NDArray[np.int64]:
    """Return the addresses of the bytes of one random element from each of equal parts of `tensor`.

    A tensor of three or more dimensions has a part for each leading index, such as each expert.
    """
    element_count = tensor.numel()
    part_count = _MIN_SAMPLE_ELEMENTS
    if tensor.ndim >= 3:
        # A multiple of the leading dimension, so that no part spans two experts.
        part_count += -part_count % tensor.shape[0]
    part_count = min(part_count, _MAX_SAMPLE_ELEMENTS, element_count)
    bounds = np.arange(part_count + 1) * element_count // part_count
    indices = generator.integers(bounds[:-1], bounds[1:])
    coordinates = np.unravel_index(indices, tuple(tensor.shape) or (1,))
    offsets = np.dot(tensor.stride() or (1,), coordinates) * tensor.element_size()
    byte_offsets = offsets[:, np.newaxis] + np.arange(tensor.element_size())
    return np.asarray(tensor.data_ptr() + byte_offsets.ravel(), np.int64)

"""One description for NumPy arrays, torch tensors and anything with the buffer protocol."""

import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import DeviceError, KVFerryError, LayoutError

if TYPE_CHECKING:
    from kvferry.memory.gpu.device import Gpu

_dtype_name = functools.lru_cache(maxsize=64)(str)  # NumPy spends 10 µs on a name


class GpuView:
    """A CUDA tensor's geometry, in NumPy's terms."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.itemsize: int = tensor.element_size()
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.strides = tuple(stride * self.itemsize for stride in tensor.stride())
        self.ndim: int = tensor.ndim
        self.nbytes: int = tensor.nbytes

    def __getitem__(self, index: None) -> "GpuView":
        return GpuView(self.tensor[index])


class Buffer(NamedTuple):
    view: NDArray[Any] | GpuView  # keeps the memory alive; an array's own dtype may be a stand-in
    dtype: str
    gpu: "Gpu | None" = None

    @property
    def address(self) -> int:
        view = self.view
        return int(view.tensor.data_ptr()) if isinstance(view, GpuView) else view.ctypes.data

    @property
    def is_contiguous(self) -> bool:
        view = self.view
        return view.tensor.is_contiguous() if isinstance(view, GpuView) else view.flags.c_contiguous

    @property
    def writable(self) -> bool:
        is_allowed = isinstance(self.view, GpuView) or self.view.flags.writeable
        return is_allowed and (self.is_contiguous or not _may_overlap_itself(self.view))

    @property
    def extent(self) -> tuple[int, int]:
        """The addresses that it lies between. On a GPU, those of its whole storage."""
        if isinstance(view := self.view, GpuView):
            storage = view.tensor.untyped_storage()
            return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        reaches = [
            stride * (size - 1) for stride, size in zip(view.strides, view.shape, strict=True)
        ]
        start = self.address + sum(reach for reach in reaches if reach < 0)
        return start, start + (sum(map(abs, reaches)) + view.itemsize if view.size else 0)


def is_torch(value: object, kind: str) -> bool:
    """Whether `value` is a `torch.<kind>`, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def as_buffer(memory: Any) -> Buffer:
    """Describes `memory` where it lies. It is never copied."""
    if isinstance(memory, Buffer):
        return memory
    if is_torch(memory, "Tensor"):
        return _tensor_buffer(memory)
    try:
        view = np.asarray(memory if isinstance(memory, np.ndarray) else memoryview(memory))
    except (TypeError, ValueError):
        raise LayoutError(
            f"A {type(memory).__name__} is not a piece of memory. "
            "Pass a NumPy array, a torch tensor or a bytes-like object."
        ) from None
    if view.dtype.hasobject:
        raise LayoutError("An array of Python objects holds only pointers. Use a numeric dtype.")
    return Buffer(view, _dtype_name(view.dtype))


def _tensor_buffer(tensor: Any) -> Buffer:
    torch, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise LayoutError(
            f"The tensor is on {tensor.device}, and only host and CUDA memory is supported. "
            "Use .cpu()."
        )
    # NumPy lacks bfloat16 and fp8. Going through it also stops torch from moving the storage.
    stand_ins = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    try:
        plain = tensor.detach().view(stand_ins.get(tensor.element_size(), tensor.dtype))
        view = GpuView(plain) if tensor.is_cuda else plain.numpy()
    except (RuntimeError, TypeError) as error:
        raise LayoutError(f"Pass a plain, dense tensor. This one is not: {error}") from None
    return Buffer(view, dtype, _gpu_at(tensor.device.index) if tensor.is_cuda else None)


def _gpu_at(index: int) -> "Gpu":
    try:
        from kvferry.memory.gpu.device import gpu_at

        return gpu_at(index)
    except KVFerryError:
        raise
    except Exception as error:
        raise DeviceError(
            f"Cannot build the GPU kernels: {error}. Install kvferry[gpu], and the C compiler "
            "that Triton needs."
        ) from error


def _may_overlap_itself(view: NDArray[Any] | GpuView) -> bool:
    """True for expanded and sliding-window views, where one write would land in many places."""
    reach = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False

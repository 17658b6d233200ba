"""vLLM-Omni's own MessagePack, except that tensors and arrays travel beside it, uncopied."""

from typing import Any

import numpy as np
import torch
from vllm_omni.distributed.omni_connectors.utils.serialization import (
    OmniMsgpackDecoder,
    OmniMsgpackEncoder,
)

from kvferry.cache.mailbox import Chunk, Parcel
from kvferry.settings import KIB

_SMALL_BYTES = 64 * KIB


def encode(value: Any) -> tuple[bytes, Parcel]:
    encoder = _Encoder()
    try:
        return encoder.encode(value), encoder.parcel
    finally:
        del encoder.encoder  # a cycle, which would keep the tensors until the next collection


def decode(chunk: Chunk) -> Any:
    return _Decoder(chunk).decode(chunk.note)


class _Encoder(OmniMsgpackEncoder):
    def __init__(self) -> None:
        super().__init__()
        self.parcel = Parcel()

    def _encode_tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        # Each of these calls lets go of the GIL, so they are made only when needed.
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if tensor.nbytes and not tensor.data_ptr():
            raise TypeError(f"A {type(tensor).__name__} has no memory of its own to send.")
        offset = self.parcel.add(tensor.data_ptr(), tensor.nbytes, tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"__tensor__": (dtype, tuple(tensor.shape), offset, tensor.nbytes)}

    def _encode_ndarray(self, array: Any) -> dict[str, Any]:
        array = np.asarray(array, order="C")
        offset = self.parcel.add(array.ctypes.data, array.nbytes, array)
        return {"__ndarray__": (array.dtype.str, array.shape, offset, array.nbytes)}


class _Decoder(OmniMsgpackDecoder):
    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self._data = chunk.data

    def _decode_tensor(self, marked: dict[str, Any]) -> torch.Tensor:
        name, shape, offset, nbytes = marked["__tensor__"]
        dtype = getattr(torch, name)
        if not nbytes:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(self._bytes(offset, nbytes), dtype=dtype)
        return flat if len(shape) == 1 else flat.view(shape)

    def _decode_ndarray(self, marked: dict[str, Any]) -> Any:
        dtype, shape, offset, nbytes = marked["__ndarray__"]
        return np.ndarray(shape, dtype, self._bytes(offset, nbytes))

    def _bytes(self, offset: int, nbytes: int) -> Any:
        """A flag that outlives a large tensor must not keep the whole chunk alive."""
        part = self._data[offset : offset + nbytes]
        return part.copy() if nbytes < _SMALL_BYTES < len(self._data) else part

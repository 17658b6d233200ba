"""A model's identity, read afresh from its content for every request.

Nothing tells us when weights change: `weight.data += delta`, which PEFT's merge uses, leaves even
the version counter alone. So each request checksums them all, at about the cost of decoding one
token, and only a tensor whose checksum is new is hashed with BLAKE3 again.
"""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import torch
import transformers
import xxhash
from blake3 import blake3

from kvferry.engines.transformers.inventory import Inventory
from kvferry.engines.transformers.support import check_adapters
from kvferry.memory.parallel import threads_for

# These say where a model came from, or what it returns. The tensors themselves give the dtype.
_IGNORED_CONFIG = {
    "_name_or_path",
    "architectures",
    "dtype",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "transformers_version",
    "use_cache",
}


class Fingerprint(NamedTuple):
    weights: bytes  # active adapters included
    config: bytes
    dtypes: str
    obstacle: str | None  # why nothing may be cached at the moment


class Fingerprinter:
    def __init__(self, model: Any, inner: Any) -> None:
        self._model, self._inner = model, inner
        self._seed = int.from_bytes(os.urandom(8))
        self._digests: dict[bytes, bytes] = {}  # by checksum

    def read(self) -> Fingerprint:
        check_adapters(self._model, self._inner)
        inventory = Inventory(self._inner)
        tensors = inventory.tensors
        digests = self._digest_all(list(tensors.values()))
        weights = [
            (path, str(tensor.dtype), tuple(tensor.shape), digest)
            for (path, tensor), digest in zip(tensors.items(), digests, strict=True)
        ]
        device = self._inner.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtypes = f"{sorted({dtype for _, dtype, _, _ in weights})}, autocast {autocast}"
        config = _digest_of((self._config(), inventory.facts))
        return Fingerprint(_digest_of(weights), config, dtypes, inventory.obstacle)

    def _config(self) -> str:
        config = self._inner.config
        fields = {key: item for key, item in config.to_dict().items() if key not in _IGNORED_CONFIG}
        # A release may change how a model lays out its keys, as by interleaving RoPE.
        code = transformers.__version__, config._attn_implementation
        return json.dumps((code, fields), sort_keys=True, default=repr)

    def _digest_all(self, tensors: list[torch.Tensor]) -> list[bytes]:
        # Tied weights are read once. The largest go first, so that the threads end together.
        unique = sorted(
            {id(tensor): tensor for tensor in tensors}.values(), key=lambda t: -t.nbytes
        )
        found = self._digest_on_gpus([tensor for tensor in unique if tensor.is_cuda])
        unique = [tensor for tensor in unique if id(tensor) not in found]
        pending = iter(unique)

        def work() -> None:
            for tensor in pending:
                found[id(tensor)] = self._digest(tensor)

        threads = threads_for(sum(tensor.nbytes for tensor in unique))
        with ThreadPoolExecutor(threads) as pool:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()
            for helper in helpers:
                helper.result()
        self._digests = dict(found.values())
        return [found[id(tensor)][1] for tensor in tensors]

    def _digest_on_gpus(self, tensors: list[torch.Tensor]) -> dict[int, tuple[bytes, bytes]]:
        """A tensor is copied to the host only when its checksum is new."""
        found = {}
        for device in {tensor.device for tensor in tensors}:
            from kvferry.memory.gpu.checksums import checksums

            there = [tensor for tensor in tensors if tensor.device == device]
            for tensor, checksum in zip(there, checksums(there, self._seed), strict=True):
                found[id(tensor)] = checksum, self._digests.get(checksum) or self._digest(tensor)[1]
        return found

    def _digest(self, tensor: torch.Tensor) -> tuple[bytes, bytes]:
        dense = tensor.detach().cpu().contiguous()
        content = memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        checksum = xxhash.xxh3_128_digest(content, self._seed)
        return checksum, self._digests.get(checksum) or blake3(content.cast("B")).digest()


def _digest_of(value: object) -> bytes:
    return blake3(msgspec.msgpack.encode(value)).digest()

"""Quick checksums of tensors, taken where they lie. They notice a change; they name nothing."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from kvferry.memory.gpu.kernels import WARPS, checksum_kernel
from kvferry.settings import MIB

WORD_BYTES = 8
_ROW_WORDS, _STEP_WORDS = MIB // WORD_BYTES, 2048


def _in_words(tensor: torch.Tensor) -> torch.Tensor:
    """Itself as a rule. An odd one is copied, and padded with zeros."""
    is_whole_words = tensor.nbytes and not (tensor.data_ptr() | tensor.nbytes) % WORD_BYTES
    if is_whole_words and tensor.is_contiguous():
        return tensor
    padded = tensor.new_zeros(2 + tensor.nbytes // 16 * 2, dtype=torch.int64)
    padded.view(tensor.dtype)[: tensor.numel()] = tensor.detach().flatten()
    return padded


def checksums(tensors: Sequence[torch.Tensor], seed: int) -> list[bytes]:
    """For tensors of one device, in one launch on its current stream, for which it waits."""
    sizes, tensors = [tensor.nbytes for tensor in tensors], list(map(_in_words, tensors))
    words = np.array([tensor.nbytes for tensor in tensors]) // WORD_BYTES
    rows = -(-words // _ROW_WORDS)
    firsts = np.cumsum(rows) - rows
    starts = (np.arange(rows.sum()) - np.repeat(firsts, rows)) * _ROW_WORDS
    addresses = np.repeat([tensor.data_ptr() for tensor in tensors], rows) + WORD_BYTES * starts
    counts = np.minimum(np.repeat(words, rows) - starts, _ROW_WORDS)
    table = torch.from_numpy(np.stack([addresses, counts], axis=1)).to(tensors[0].device)
    sums = table.new_empty(len(table))
    with torch.cuda.device_of(table):
        checksum_kernel[(len(table),)](table, sums, seed >> 1, _STEP_WORDS, num_warps=WARPS)
    parts = np.split(np.stack([sums.cpu().numpy(), np.repeat(sizes, rows)], axis=1), firsts[1:])
    return [xxhash.xxh3_128_digest(part.tobytes(), seed) for part in parts]

"""Stand-ins for a model's layers. Each value names its prefix, layer, head and position.

They read and write pages as each backend's own source does, sharing no code with the connector.
"""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from tests.vllm.support.specs import HAS_MANAGERS, layer_spec, state_spec

HEAD_SIZE, WINDOW, CHUNK = 8, 40, 64
STATE_HEADS, STATE_HEAD_SIZE, STATE_SIZE, CONV_ROWS = 8, 2, 2, 3


def values(*axes):
    """A different number for each combination, with one axis for each argument."""
    mixed = np.zeros((), np.uint64)
    for axis in axes:
        mixed = np.add.outer(mixed, np.asarray(axis).astype(np.uint64))
        mixed = np.atleast_1d(mixed) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return (mixed >> np.uint64(33)).astype(np.int32).reshape([np.size(axis) for axis in axes])


def share(total, rank, ranks):
    """The heads that a rank holds. With fewer heads than ranks, neighbours hold the same one."""
    count = max(1, total // ranks)
    return np.arange(count) + rank * total // ranks


class _Layer(torch.nn.Module):
    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: self.backend)


class Attention(_Layer):
    """`kind` is full, window, chunk, latent, replayed, sink or draft."""

    def __init__(self, kind, number, plan, rank):
        super().__init__()
        self.kind, self.number, self.plan = kind, number, plan
        self.is_latent = kind in ("latent", "replayed")
        self.backend = "FLASHMLA" if self.is_latent else plan.backend
        total = 1 if self.is_latent else plan.heads * (2 if kind == "draft" else 1)
        self.heads = share(total, rank, plan.tp)
        self.num_kv_heads, self.head_size = len(self.heads), HEAD_SIZE
        self.kv_cache_dtype = plan.kv_dtype
        self._k_scale_float = self._v_scale_float = plan.scale
        self.projection = QKVParallelLinear.__new__(QKVParallelLinear)
        torch.nn.Module.__init__(self.projection)
        self.projection.tp_size, self.projection.num_kv_heads = plan.tp, len(self.heads)
        self.projection.num_kv_head_replicas = max(1, plan.tp // total)

    def spec(self):
        heads = self.num_kv_heads
        common = {"block_size": self.plan.block, "num_kv_heads": heads, "dtype": torch.float32}
        if self.kind == "latent":
            return layer_spec("latent", common | {"head_size": 2 * HEAD_SIZE})
        if self.kind == "replayed":
            window = {"sliding_window": WINDOW, "bounded_replay": True}
            return layer_spec("replayed", common | {"head_size": 2 * HEAD_SIZE}, **window)
        common["head_size"] = HEAD_SIZE
        if self.backend == "ROCM_ATTN":
            common |= {"num_head_slots": 2, "state_content_bytes": heads * HEAD_SIZE * 4}
        if self.plan.is_nvfp4:
            common |= {"num_head_slots": 2 * heads, "state_content_bytes": HEAD_SIZE * 4}
            common["kv_quant_mode"] = specs.KVQuantMode.NVFP4
        if self.kind == "window":
            return layer_spec("window", common, sliding_window=WINDOW)
        if self.kind == "sink":
            return layer_spec("sink", common, sink_len=self.plan.block)
        if self.kind == "chunk":
            return layer_spec("chunk", common, attention_chunk_size=CHUNK)
        return layer_spec("full", common)

    def bind(self, tensor):
        """Keys and values as [page, token, head, ...]."""
        raw, heads = tensor.view(torch.int32), self.num_kv_heads
        pages, _, tokens, _ = raw.shape
        if self.backend == "CPU_ATTN":
            keys, held = raw.view(pages, heads, 2 * tokens, HEAD_SIZE).chunk(2, dim=2)
            sides = keys.view(pages, heads, HEAD_SIZE, tokens).transpose(2, 3), held
        elif self.backend == "ROCM_ATTN":
            keys = raw[:, 0].view(pages, heads, HEAD_SIZE // 4, tokens, 4).transpose(2, 3)
            sides = keys, raw[:, 1].view(pages, heads, HEAD_SIZE, tokens).transpose(2, 3)
        elif self.plan.is_nvfp4:
            sides = raw.split(heads, dim=1)
        else:
            sides = raw.split(HEAD_SIZE, dim=-1)
        self._sides = [side.transpose(1, 2).numpy() for side in sides]

    def forward(self, table, hashes, start, stop, replay_start):
        """Returns whether all that the new tokens attend to was right."""
        first = {
            "window": start - WINDOW + 1,
            "replayed": max(start - WINDOW + 1, replay_start),
            "chunk": start - start % CHUNK,
        }.get(self.kind, 0)
        is_right = True
        for number, side in enumerate(self._sides):
            where, expected = self._cells(side, number, table, hashes, max(0, first), start)
            is_right &= np.array_equal(side[where], expected)
            where, new = self._cells(side, number, table, hashes, start, stop)
            side[where] = new
        return is_right

    def _cells(self, side, number, table, hashes, start, stop):
        positions, page_tokens = np.arange(start, stop), side.shape[1]
        block, offset = np.divmod(positions, self.plan.block)
        pages = np.array(table)[block] * (self.plan.block // page_tokens) + offset // page_tokens
        # A draft model's KV also depends on the next token.
        prefixes = hashes[int(self.kind == "draft"), positions]
        cells = values(prefixes, self.heads, np.arange(HEAD_SIZE), 2 * self.number + number)
        return (pages, offset % page_tokens), cells.reshape(len(positions), *side.shape[2:])


class Recurrent(_Layer):
    """`kind` is the name of one of vLLM's Mamba types."""

    backend = "MAMBA2_ATTN"

    def __init__(self, kind, number, plan, rank):
        super().__init__()
        self.kind, self.number, self.plan = kind, number, plan
        heads = share(STATE_HEADS, rank, plan.tp)
        own = np.add.outer(heads * STATE_HEAD_SIZE, np.arange(STATE_HEAD_SIZE))
        groups = share(plan.state_groups, rank, plan.tp)
        shared = np.add.outer(groups * STATE_SIZE, np.arange(STATE_SIZE)).ravel()
        x, b, c = own.ravel(), 100 + shared, 200 + shared
        self._channels = np.concatenate({"MAMBA2": [x, b, c], "GDN_ATTN": [b, c, x]}.get(kind, [x]))
        self._rows = own if kind in ("MAMBA2", "GDN_ATTN") else x
        if kind == "MAMBA2":
            self.groups_ssm_state_size = len(shared) * plan.tp
            self.norm = SimpleNamespace(n_groups=plan.state_groups)

    def spec(self):
        shapes = tuple(state.shape for state in self._expected(0))
        attention = Attention("full", 0, self.plan, 0).spec()
        page = {
            "block_size": self.plan.block if self.plan.prefix_caching else self.plan.max_tokens,
            "shapes": shapes,
            "dtypes": (torch.float32,) * len(shapes),
            "page_size_padded": getattr(attention, "spec", attention).page_size_bytes,
            "mamba_type": MambaAttentionBackendEnum[self.kind],
        }
        return state_spec(
            page,
            self.plan.prefix_caching,
            num_prefill_checkpoint_blocks=int(self.plan.checkpoints),
            prefill_checkpoint_alignment=1 if self.plan.checkpoints else None,
        )

    def bind(self, tensor):
        self._pages = tensor.squeeze((1, 2)).view(torch.int32).numpy()

    def forward(self, table, hashes, start, stop, replay_start):
        block = self.plan.block if self.plan.prefix_caching else 1 << 30
        before, after = (start - 1) // block, (stop - 1) // block
        is_right = not start or np.array_equal(
            self._pages[table[before]], self._page(hashes, start)
        )
        self._pages[table[after]] = self._page(hashes, stop)
        is_in_table = self.plan.checkpoints and not HAS_MANAGERS
        if is_in_table and after - 1 > before and table[after - 1]:
            self.export(table[after - 1], hashes, after * block)
        return is_right

    def export(self, block_id, hashes, tokens):
        self._pages[block_id] = self._page(hashes, tokens)

    def _page(self, hashes, tokens):
        return np.concatenate([state.ravel() for state in self._expected(hashes[0, tokens - 1])])

    def _expected(self, prefix):
        conv = values(np.arange(CONV_ROWS), self._channels, prefix, self.number)[..., 0, 0]
        state = values(self._rows.ravel(), np.arange(STATE_SIZE), prefix, 1000 + self.number)
        conv = conv.T if is_conv_state_dim_first() else conv
        return [conv] + [state.reshape(*self._rows.shape, -1)] * (self.kind != "SHORT_CONV")

"""A paged engine whose every value encodes its layer, part, head, position and index."""

import itertools

import numpy as np

from kvferry import paged_kv

DIM = 4
POISON = -1

# The order in memory of the axes part, block, head, token and dim.
ARRANGEMENTS = ("pbhtd", "pbthd", "bphtd", "bhtpd", "bthpd", "pbhdt")


def value(layer, part, head, position):
    return (((layer * 2 + part) * 8 + head) * 1024 + position) * DIM + np.arange(DIM)


class Rank:
    def __init__(self, agent, layers, heads, block_tokens, arrangement, tokens, parts=2, seed=0):
        needed = -(-tokens // block_tokens)
        self.layers, self.heads, self.parts, self.tokens = layers, heads, parts, tokens
        self.block_tokens = block_tokens
        self.blocks = np.random.default_rng(seed).permutation(needed + 2)[:needed].tolist()
        sizes = {"p": parts, "b": needed + 2, "h": len(heads), "t": block_tokens, "d": DIM}
        memory = agent.allocate([len(layers), *map(sizes.get, arrangement)], np.int32)
        memory[:] = POISON
        self.cells = np.einsum(f"l{arrangement}->lpbhtd", memory)
        tensors = {layer: tuple(self.cells[index]) for index, layer in enumerate(layers)}
        self.pages = paged_kv(tensors, "block head token dim", first_head=heads[0])
        self.region = agent.register(self.pages)

    def expected(self, skip_tokens=0):
        """The naive reference: one cell at a time, with no strides."""
        cells = np.full(self.cells.shape, POISON, np.int32)
        axes = enumerate(self.layers), range(self.parts), enumerate(self.heads)
        for (at_layer, layer), part, (at_head, head) in itertools.product(*axes):
            for position in range(skip_tokens, self.tokens):
                block = self.blocks[position // self.block_tokens]
                cell = at_layer, part, block, at_head, position % self.block_tokens
                cells[cell] = value(layer, part, head, position)
        return cells

    def compute(self):
        self.cells[:] = self.expected()
        return self


def shards(layer_cuts, tensor_parallel, total_heads):
    """Each rank's layers and heads. With fewer heads than ranks, heads are replicated."""
    each = max(1, total_heads // tensor_parallel)
    firsts = [rank * total_heads // tensor_parallel for rank in range(tensor_parallel)]
    stages = [range(*cut) for cut in itertools.pairwise(layer_cuts)]
    return [(layers, range(first, first + each)) for layers in stages for first in firsts]

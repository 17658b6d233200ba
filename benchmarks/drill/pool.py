"""An engine's few KV blocks. Those that are freed are poisoned, and are the next to be used."""

import numpy as np

import kvferry
from benchmarks.drill.contents import TOKEN_SHAPE, poison_of, require
from benchmarks.drill.plan import ENGINES

_POOL_TOKENS = 2048
# Engines differ, so that every copy between them is also a rearrangement.
_LAYOUTS = [(16, "head token"), (32, "token head"), (16, "token head")]


class Pool:
    def __init__(self, role, allocate):
        self.block_tokens, order = _LAYOUTS[ENGINES.index(role)]
        self.poison = poison_of(role)
        layers, planes, heads, words = TOKEN_SHAPE
        sizes = {"head": heads, "token": self.block_tokens}
        blocks = _POOL_TOKENS // self.block_tokens
        memory = allocate((layers, planes, blocks, *map(sizes.get, order.split()), words), "u8")
        memory.view(np.uint8).fill(self.poison)
        self.pages = kvferry.paged_kv([*map(tuple, memory)], f"block {order} dim")
        token, head = (3 + order.split().index(axis) for axis in ("token", "head"))
        self._blocks = memory.transpose(2, token, 0, 1, head, 5)
        self._free = list(range(blocks))

    def has_room(self, tokens):
        return tokens <= len(self._free) * self.block_tokens

    def take(self, tokens):
        blocks = [self._free.pop() for _ in range(-(-tokens // self.block_tokens))]
        require(self._blocks[blocks], "a free block", self.poison)
        return blocks

    def give_back(self, blocks):
        self._blocks[blocks] = self.poison * 0x0101010101010101
        self._free += blocks

    def write(self, blocks, kv):
        for block, start in zip(blocks, range(0, len(kv), self.block_tokens), strict=True):
            part = kv[start : start + self.block_tokens]
            self._blocks[block, : len(part)] = part

    def read(self, blocks):
        return self._blocks[blocks].reshape(-1, *TOKEN_SHAPE)

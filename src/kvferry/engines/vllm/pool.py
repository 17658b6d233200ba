"""The blocks that saves are reading, in vLLM's pool.

A save never keeps a block from the engine. If the pool hands one out, the save is cancelled
before the step that writes to it.
"""

from collections.abc import Sequence
from typing import Any


class SavedBlocks:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._reused: list[Any] = []
        self._ids: dict[int, set[int]] = {}  # by save
        # vLLM reuses a block without a hash first. Once its request lets go, it is put last.
        self._held: dict[int, tuple[Any, int]] = {}  # by id: the block, and the latest save of it

    def saves(self) -> list[int]:
        return list(self._ids)

    def watch(self, save: int, blocks: Sequence[Any]) -> None:
        """The caller's request holds the blocks, or has let go since the pool last gave any out."""
        self._ids[save] = {block.block_id for block in blocks}
        self._pool.touch(blocks)
        self._pool.unpin_blocks(blocks, self._reused.append)
        unhashed = [block for block in blocks if block.block_hash is None]
        self._pool.touch([block for block in unhashed if block.block_id not in self._held])
        self._held |= {block.block_id: (block, save) for block in unhashed}

    def forget(self, save: int) -> None:
        self._ids.pop(save, None)
        ids = [block_id for block_id, (_, latest) in self._held.items() if latest == save]
        self._pool.free_blocks([self._held.pop(block_id)[0] for block_id in reversed(ids)])

    def holds_any(self) -> bool:
        return bool(self._held)

    def abandoned(self) -> list[Any]:
        """The blocks that only a save still holds."""
        return [block for block, _ in self._held.values() if block.ref_cnt == 1]

    def release_abandoned(self) -> None:
        if self._held:
            self._release(self.abandoned())

    def release_all(self) -> None:
        self._release([block for block, _ in self._held.values()])

    def _release(self, blocks: list[Any]) -> None:
        self._pool.unpin_blocks(reversed(blocks), self._reused.append)
        for block in blocks:
            del self._held[block.block_id]

    def take_spoiled(self) -> list[int]:
        """The saves that read a block which the pool has given out since the last call."""
        reused = {block.block_id for block in self._reused} if self._ids else set()
        self._reused.clear()
        return (
            [save for save, ids in self._ids.items() if not ids.isdisjoint(reused)]
            if reused
            else []
        )


def first_held_token(table: Sequence[Any], block_tokens: int, start: int, stop: int) -> int:
    """The first token from `start` on whose block the request still has, as it has all after it."""
    index = -(-stop // block_tokens)
    while index > start // block_tokens and not table[index - 1].is_null:
        index -= 1
    return max(start, index * block_tokens)


def blocks_between(table: Sequence[Any], block_tokens: int, start: int, stop: int) -> list[Any]:
    return list(table[start // block_tokens : -(-stop // block_tokens)]) if start < stop else []


def ids_up_to(table: Sequence[Any], block_tokens: int, stop: int) -> list[int]:
    return [block.block_id for block in table[: -(-stop // block_tokens)]]

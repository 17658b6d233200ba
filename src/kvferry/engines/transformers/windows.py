"""A sliding-window layer that keeps the tokens of its snapshots as they pass."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvferry.errors import LayoutError
from kvferry.kv.keys import BLOCK_TOKENS

Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, [row, head, token, dim]


def history_tokens(window: int) -> int:
    """A snapshot starts at a block's edge, and serves its text's last token too."""
    return window + BLOCK_TOKENS - 1


class _Excerpt(DynamicLayer):
    """A copy of the columns from `first` on, which grows until it reaches `stop`."""

    def __init__(self, first: int, stop: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.first, self.stop = first, stop


class WindowLayer(DynamicSlidingWindowLayer):
    """To the model it is a plain window. It may hold a little more history, or less."""

    def __init__(self, sliding_window: int) -> None:
        super().__init__(sliding_window)
        self.excerpts: list[_Excerpt] = []

    def keep(self, ranges: list[tuple[int, int]]) -> None:
        """Keeps what it has or will get of these ascending ranges of columns."""
        for first, stop in ranges:
            if self.excerpts and first <= self.excerpts[-1].stop:
                self.excerpts[-1].stop = max(stop, self.excerpts[-1].stop)
            else:
                self.excerpts.append(_Excerpt(first, stop))
        self._copy_excerpts()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        was_recording, self.record_past = self.record_past, True
        visible = super().update(key_states, value_states, *args, **kwargs)
        self.record_past = was_recording
        self._copy_excerpts()
        if not was_recording:
            kept = history_tokens(self.sliding_window)
            self.keys, self.values = (tensor[:, :, -kept:] for tensor in history_of(self)[1])
        return visible

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = min(DynamicLayer.get_seq_length(self), self.sliding_window - 1)
        return seen + query_length, self.cumulative_length - seen

    def crop(self, tokens_to_remove: int) -> None:
        left = DynamicLayer.get_seq_length(self) + tokens_to_remove
        if left < min(self.cumulative_length + tokens_to_remove, self.sliding_window - 1):
            raise LayoutError(
                f"A window no longer has the tokens from before the last {-tokens_to_remove}. "
                "Load the shorter prompt instead, or crop only what was added while recording."
            )
        super().crop(tokens_to_remove)
        for excerpt in self.excerpts:
            excess = excerpt.first + excerpt.get_seq_length() - self.cumulative_length
            excerpt.crop(-max(0, excess))

    def reset(self) -> None:
        super().reset()
        self.excerpts.clear()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        for layer in self._parts():
            DynamicLayer.reorder_cache(layer, beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        for layer in self._parts():
            DynamicLayer.batch_repeat_interleave(layer, repeats)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        for layer in self._parts():
            DynamicLayer.batch_select_indices(layer, indices)

    def _parts(self) -> list[DynamicLayer]:
        return [self, *self.excerpts]

    def _copy_excerpts(self) -> None:
        for excerpt in self.excerpts if self.is_initialized else ():
            held_from, pair = history_of(self)
            if not excerpt.get_seq_length():
                excerpt.reset()
                excerpt.first = max(excerpt.first, held_from)
            first = excerpt.first + excerpt.get_seq_length() - held_from
            stop = min(excerpt.stop, self.cumulative_length) - held_from
            if 0 <= first < stop:
                keys, values = (tensor[:, :, first:stop].detach() for tensor in pair)
                excerpt.update(keys, values)


def history_of(layer: Any) -> tuple[int, Pair]:
    """The first column that any window layer still has, and its tensors from there on."""
    return layer.cumulative_length - layer.keys.shape[2], (layer.keys, layer.values)


def excerpts_of(layer: Any) -> list[tuple[int, Pair]]:
    """Each run of columns that a window layer has: the first column, and the tensors."""
    excerpts = [each for each in getattr(layer, "excerpts", ()) if each.get_seq_length()]
    return [history_of(layer), *((each.first, (each.keys, each.values)) for each in excerpts)]

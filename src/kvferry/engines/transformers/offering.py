"""What a hand-off holds, and filling it layer by layer while the decoder is already pulling."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kvferry.engines.transformers.contents import Contents, Layers, contents_of, cut
from kvferry.engines.transformers.tensors import CacheShape
from kvferry.transfer.handles import Offer


def handed_tokens(prompt_tokens: int) -> int:
    """The decoder computes the last token, and a recurrent state could not be wound back to it."""
    return max(1, prompt_tokens - 1)


def handed_contents(shape: CacheShape, past: Any) -> Contents:
    contents = contents_of(past)
    if shape.window:
        return contents._replace(windows=cut(contents.windows, 0, 1 - shape.window.reach))
    return contents


def room_for_hand_off(shape: CacheShape, full: Layers, tokens: int) -> Contents:
    window_tokens = min(tokens, shape.window.reach - 1) if shape.window else 0
    return Contents(full, shape.new_windows(1, window_tokens), shape.new_states())


@contextmanager
def filling(offer: Offer, room: Contents, shape: CacheShape, past: Any) -> Iterator[None]:
    """Copies each full layer to `room` once the model has moved on from it, and announces it.

    The last comes only after the block, so that an error in it can still revoke the offer.
    """
    targets, numbers, copied = room.tensors(), list(room.full), 0

    def copy_up_to(count: int, sources: list[torch.Tensor]) -> None:
        nonlocal copied
        for target, source in zip(targets[copied:count], sources[copied:count], strict=True):
            target.copy_(source.detach())
        copied = max(copied, count)
        offer.ready(copied)

    def update(position: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        keys, values = original(*args, **kwargs)
        is_last_pass = keys.shape[2] == targets[0].shape[2]
        copy_up_to(2 * position * is_last_pass, contents_of(past).tensors())
        return keys, values

    try:
        for position, layer in enumerate(past.layers[at] for at in numbers):
            layer.update = functools.partial(update, position, layer.update)
        yield
        copy_up_to(len(targets), handed_contents(shape, past).tensors())
    except BaseException:
        offer.cancel()
        raise
    finally:
        for at in numbers:
            vars(past.layers[at]).pop("update", None)

"""What is known of a cache that comes back to be saved."""

from typing import Any, NamedTuple

import torch

from kvferry.engines.transformers.contents import contents_of, length_of
from kvferry.engines.transformers.fingerprint import Fingerprint
from kvferry.engines.transformers.saving import Keepsakes
from kvferry.errors import LayoutError
from kvferry.kv.keys import Chain

_ATTRIBUTE = "_kvferry_origin"


class Origin(NamedTuple):
    """Kept on each cache that `load` returns, so that `save` knows what computed it."""

    fingerprint: Fingerprint
    loaded_ids: torch.Tensor
    is_bounded: bool
    kept: Keepsakes
    chains: list[Chain]  # of the prompts that it was loaded for

    def attach_to(self, past: Any) -> None:
        setattr(past, _ATTRIBUTE, self)


def origin_of(past: Any) -> Origin | None:
    return getattr(past, _ATTRIBUTE, None)


def check_holds(past: Any, input_ids: torch.Tensor) -> None:
    """Raises if the cache cannot have come from these tokens."""
    if not (columns := length_of(past)):
        return
    rows = len(contents_of(past).tensors()[0])
    if rows != len(input_ids) or columns > input_ids.shape[1]:
        raise LayoutError(
            f"The cache holds {rows} rows of {columns} tokens, but input_ids is "
            f"{list(input_ids.shape)}. Pass every token that went into it, from the first."
        )
    if (origin := origin_of(past)) and origin.loaded_ids.numel():
        loaded = origin.loaded_ids[:, :columns]
        if not torch.equal(loaded, input_ids[:, : loaded.shape[1]].long()):
            raise LayoutError("The cache was loaded for other tokens. Pass those it holds.")

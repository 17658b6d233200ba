"""Which tokens of a padded batch have the KV that they would have alone."""

from typing import Any, NamedTuple

import numpy as np
import torch

from kvferry.errors import LayoutError
from kvferry.native.jit import Ints


class Row(NamedTuple):
    start: int  # the columns before it are padding
    tokens: Ints  # from there on, as far as they are unmasked and count their positions from 0

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def before(self, placeholder: int | None) -> "Row":
        """Cut where a token stands for content that cannot be identified."""
        return Row(self.start, self.tokens[: np.append(self.tokens == placeholder, True).argmax()])


def check_input_ids(input_ids: Any) -> None:
    is_ids = isinstance(input_ids, torch.Tensor) and not input_ids.is_floating_point()
    if not is_ids or input_ids.ndim != 2 or not input_ids.numel():
        raise LayoutError(
            "input_ids must be an integer tensor of the shape [batch, tokens], with a token at "
            'least. Tokenize with return_tensors="pt", and pass the result\'s input_ids.'
        )


def read_rows(input_ids: Any, attention_mask: Any = None, position_ids: Any = None) -> list[Row]:
    """The arguments mean what they do to the model's forward."""
    check_input_ids(input_ids)
    ids = input_ids.cpu().numpy().astype(np.int64)
    columns = np.arange(ids.shape[1])
    masks = _like(ids, "attention_mask", attention_mask, 1) != 0
    positions = _like(ids, "position_ids", position_ids, columns)
    rows = []
    for tokens, mask, position in zip(ids, masks, positions, strict=True):
        start = int(mask.argmax())
        as_if_alone = np.append((mask & (position == columns - start))[start:], False)
        rows.append(Row(start, tokens[start : start + as_if_alone.argmin()]))
    return rows


def prompt_lengths(input_ids: Any, attention_mask: Any, inputs_embeds: Any) -> list[int]:
    """Without left padding. Empty for a call whose prompts are not plain rows of tokens."""
    if isinstance(inputs_embeds, torch.Tensor):
        input_ids = torch.zeros(inputs_embeds.shape[:2], dtype=torch.long, device="cpu")
    try:
        return [input_ids.shape[1] - row.start for row in read_rows(input_ids, attention_mask)]
    except LayoutError:
        return []


def _like(ids: Ints, name: str, given: Any, default: Any) -> Any:
    if given is None:
        return np.broadcast_to(default, ids.shape)
    values = torch.as_tensor(given).long().cpu().numpy()
    if values.shape not in (ids.shape, (1, ids.shape[1])):
        raise LayoutError(
            f"{name} has the shape {list(values.shape)}, and input_ids {list(ids.shape)}. "
            "Pass both for the whole prompt."
        )
    return np.broadcast_to(values, ids.shape)

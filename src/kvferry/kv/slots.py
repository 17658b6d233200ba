"""Where a step writes its KV while some of its requests replay tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvferry.errors import LayoutError
from kvferry.kv.resuming import Group, Resume

PAD_SLOT = -1  # kernels write nothing for it


class ReplaySlots(NamedTuple):
    replay_starts: NDArray[np.int64]  # by request; its windows see nothing before this token
    slots: NDArray[np.int64]  # by group and token


def replay_slots(
    groups: Sequence[Group],
    resumes: Sequence[Resume],
    is_prefilling: ArrayLike,
    token_counts: ArrayLike,
    positions: ArrayLike,
    slots: ArrayLike,
) -> ReplaySlots:
    """Keeps a step's replayed tokens from overwriting the rows that were loaded.

    `resumes`, `is_prefilling` and `token_counts` have an item for each request. `positions` has
    one for each token of the step, request after request, and `slots` such a row for each group.
    """
    is_prefilling, counts = np.asarray(is_prefilling, np.bool_), np.asarray(token_counts, np.int64)
    positions, slots = np.asarray(positions, np.int64), np.asarray(slots, np.int64)
    fits_requests = is_prefilling.shape == counts.shape == (len(resumes),) and (counts >= 0).all()
    fits_tokens = positions.shape == (counts.sum(),) and slots.shape == (len(groups), counts.sum())
    if not (fits_requests and fits_tokens):
        raise LayoutError(
            "Give each request a resume, a flag and a count of tokens, each of those tokens a "
            "position, and each group a slot for every position."
        )
    hits = np.array([each.tokens for each in resumes], np.int64)
    # A window that starts from a snapshot does see the tokens before the replay.
    starts = np.array([each.replay_start * (each.way != "snapshot") for each in resumes], np.int64)
    is_replayed = positions < np.repeat(hits * is_prefilling, counts)
    is_full = np.array([group.kind == "full" for group in groups], np.bool_)
    padded = np.where(np.outer(is_full, is_replayed), PAD_SLOT, slots)
    return ReplaySlots(starts * is_prefilling, padded)

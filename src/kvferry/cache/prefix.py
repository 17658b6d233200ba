"""What the cache layer works on, and what it reports."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part
from kvferry.memory.pages import Pages
from kvferry.native.jit import Ints
from kvferry.telemetry.requests import Reason, RequestRecord


class Stretch(msgspec.Struct, frozen=True):
    """Tokens `start` to `stop` of a prompt, in one cache group."""

    group: int
    start: int
    stop: int
    blocks: list[int]  # from the prompt's first token on; those before `start` are not touched
    keys: list[bytes]  # of each row; a hand-off needs only the last


class Prefix(NamedTuple):
    """A stretch of one part, and the pages that hold or will hold it."""

    part: Part
    group: Group
    pages: Pages
    stretch: Stretch

    def cells(self) -> tuple[Ints, int, int]:
        """The stretch in the layout's own terms: a list of pages, and a range of their tokens."""
        stretch, part = self.stretch, self.part
        blocks = np.array(stretch.blocks, np.int64)
        pages = np.add.outer(blocks * part.block_pages, np.arange(part.block_pages)).ravel()
        return pages, stretch.start // part.cell_tokens, -(-stretch.stop // part.cell_tokens)


@dataclass
class Reuse:
    """What the cache did for one request. Token counts leave out padding."""

    prompt_tokens: int = 0
    reused_tokens: int = 0  # not computed at all
    replayed_tokens: int = 0  # loaded, but computed again to rebuild a window or a state
    source: Literal["store", "hand-off"] | None = None
    link: str | None = None
    link_reason: str = ""
    nbytes: int = 0
    seconds: float = 0.0  # spent moving those bytes
    fell_back: bool = False  # to tcp, within one host
    failure: Reason | None = None  # of the latest load or save that came short
    records: list[RequestRecord] = field(default_factory=list)  # one for each row of a batch

"""Keys: chained BLAKE3 digests of everything that decides a block's KV values.

docs/keys.md specifies the bytes that are hashed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

BLOCK_TOKENS = 16

_ROOT_CONTEXT = "kvferry 1 root key"
_TOKEN = np.dtype("<i8")


def field(tag: str, value: bytes | str) -> bytes:
    """Tag and value, each after its length, so that no two lists of fields read alike."""
    name = tag.encode()
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return len(name).to_bytes(8, "little") + name + len(data).to_bytes(8, "little") + data


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What decides KV values apart from the prompt. Every digest is one of content."""

    weights: bytes
    config: bytes  # architecture, RoPE and quantization
    kv_dtype: str
    kv_scales: bytes = b""
    adapter: bytes = b""
    group: str = "all"
    salt: bytes | str = b""

    def root(self) -> bytes:
        fields = b"".join(field(tag, value) for tag, value in sorted(vars(self).items()))
        return blake3(fields, derive_key_context=_ROOT_CONTEXT).digest()


class Media(NamedTuple):
    """Tokens that stand for an image or a sound. A digest of None means unknown content."""

    start: int
    stop: int
    digest: bytes | None


class Chain:
    """The keys of one prompt. `tokens` counts those before the first that cannot be identified."""

    def __init__(
        self,
        identity: Identity,
        tokens: ArrayLike,
        *,
        media: Sequence[Media] = (),
        embeddings: NDArray[Any] | None = None,
        lookahead: int = 0,
    ) -> None:
        """`embeddings` has a row for each leading token that the model is given as a vector.

        `lookahead` counts the later tokens on which a token's KV depends, as in a draft model.
        """
        self._ids = b""
        self._embeddings, self._lookahead = embeddings, lookahead
        self._unknown = [item.start for item in media if item.digest is None]
        self._media: dict[int, list[Media]] = {}
        for item in sorted(media, key=lambda item: item.start):
            self._media.setdefault(item.start // BLOCK_TOKENS, []).append(item)
        self._links = [identity.root()]
        self.append(tokens)

    @property
    def length(self) -> int:
        return len(self._ids) // _TOKEN.itemsize

    def append(self, tokens: ArrayLike) -> None:
        self._ids += np.asarray(tokens, _TOKEN).tobytes()
        known = min([self.length, *self._unknown])
        for block in range(len(self._links) - 1, known // BLOCK_TOKENS):
            self._links.append(self._extend(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS))
        self.tokens = max(0, known - self._lookahead)

    def key(self, tokens: int) -> bytes:
        """The key of the block, whole or partial, that ends after `tokens` tokens."""
        if not 0 <= tokens <= self.tokens:
            raise IndexError(f"This prompt has keys for up to {self.tokens} tokens, not {tokens}.")
        whole, rest = divmod(stop := tokens + self._lookahead, BLOCK_TOKENS)
        return self._extend(stop - rest, stop) if rest else self._links[whole]

    def keys_at(self, ends: range) -> list[bytes]:
        """The key for each of these ascending numbers of tokens."""
        first, step = divmod(ends.start, BLOCK_TOKENS), divmod(ends.step, BLOCK_TOKENS)
        if first[1] or step[1] or self._lookahead or ends.stop > self.tokens + 1:
            return list(map(self.key, ends))
        return self._links[first[0] : first[0] + len(ends) * step[0] : step[0]]

    def keys(self, tokens: int, start: int = 0) -> list[bytes]:
        """The keys of the blocks that hold the first `tokens` tokens, from the edge `start` on."""
        last = [self.key(tokens)] if tokens > start else []
        return self.keys_at(range(start + BLOCK_TOKENS, tokens, BLOCK_TOKENS)) + last

    def _extend(self, start: int, stop: int) -> bytes:
        block = start // BLOCK_TOKENS
        fields = field("tokens", self._ids[start * _TOKEN.itemsize : stop * _TOKEN.itemsize])
        for item in self._media.get(block, ()):
            if item.start < stop:
                fields += field("media", msgspec.msgpack.encode(item))
        if self._embeddings is not None and len(rows := self._embeddings[start:stop]):
            fields += field("embedding type", f"{rows.dtype.str}{list(rows.shape)}")
            fields += field("embeddings", rows.tobytes())
        return blake3(fields, key=self._links[block]).digest()

"""From a vLLM request to the chain of its keys."""

import dataclasses
import functools
import logging
import os
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from blake3 import blake3

from kvferry.engines.vllm.identity import adapter_digest, adapter_folder
from kvferry.engines.vllm.messages import Adapter
from kvferry.errors import KVFerryError, LayoutError
from kvferry.kv.keys import Chain, Identity, Media, field
from kvferry.telemetry.notices import Notices

_REMEMBERED_MEDIA = 1 << 16
_REMEMBERED_ADAPTERS = 4096
_EMBEDDED = -1  # in place of the id of a token that is given as a vector
_LORA_FIELDS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
)
# Such a feature's data gives only its size, or is another's.
_ENCODED_ELSEWHERE = "is_metadata_only", "encoder_input_is_fallback"

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class MediaName:
    """What one of vLLM's identifiers stands for. None once it has stood for two things."""

    digest: bytes | None


class Prompt(NamedTuple):
    chain: Chain
    adapter: Adapter | None
    media_names: list[MediaName]  # those that the chain relies on


def ready(prompt: Prompt | None) -> "Future[Prompt | None]":
    future: Future[Prompt | None] = Future()
    future.set_result(prompt)
    return future


class Prompts:
    def __init__(self, identity: Identity, lookahead: int, lora_config: Any) -> None:
        self._identity, self._lookahead = identity, lookahead
        settings = [getattr(lora_config, name, None) for name in _LORA_FIELDS]
        self._lora_settings = repr(settings).encode()
        self._hasher = ThreadPoolExecutor(1, "kvferry-hash")
        self._media: OrderedDict[str, MediaName] = OrderedDict()
        # For an adapter on a hub, this is a network call.
        self._folder_of = functools.lru_cache(_REMEMBERED_ADAPTERS)(adapter_folder)
        self._notices = Notices(logger)

    def read(self, request: Any) -> "Future[Prompt | None]":
        """None if the request cannot be identified. Files and tensors are hashed on a thread."""
        tokens = request.all_token_ids[:]
        if request.lora_request or request.mm_features or request.prompt_embeds is not None:
            try:
                return self._hasher.submit(self._read, request, tokens)
            except RuntimeError as error:  # no thread could start
                self._notices.warn(f"A request is not cached, as it cannot be hashed: {error}")
                return ready(None)
        return ready(self._read(request, tokens))

    def close(self) -> None:
        self._hasher.shutdown(wait=False, cancel_futures=True)

    def _read(self, request: Any, tokens: list[int]) -> Prompt | None:
        try:
            adapter = self._adapter(request.lora_request) if request.lora_request else None
            content = adapter.digest + self._lora_settings if adapter else b""
            salt = request.cache_salt or b""
            identity = dataclasses.replace(self._identity, adapter=content, salt=salt)
            names = [self._identify(feature) for feature in request.mm_features]
            places = [feature.mm_position for feature in request.mm_features]
            media = [
                Media(place.offset, place.offset + place.length, name.digest)
                for place, name in zip(places, names, strict=True)
            ]
            ids, vectors = _inputs(request, tokens)
            chain = Chain(identity, ids, media=media, embeddings=vectors, lookahead=self._lookahead)
        except Exception as error:  # noqa: BLE001 - vLLM decides whether the request is valid
            # A library's message could quote the prompt or the salt.
            cause = error if isinstance(error, OSError | KVFerryError) else type(error).__name__
            self._notices.warn(f"A request is not cached, as it cannot be identified: {cause}")
            return None
        return Prompt(chain, adapter, [name for name in names if name.digest])

    def _adapter(self, lora: Any) -> Adapter:
        digest = adapter_digest(lora, self._folder_of(lora.lora_path))
        return Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path, digest)

    def _identify(self, feature: Any) -> MediaName:
        """By content, since vLLM's own identifier may be one that the client chose."""
        place, data, digest = feature.mm_position, feature.data, None
        is_elsewhere = any(getattr(feature, flag, False) for flag in _ENCODED_ELSEWHERE)
        # An address would point into shared memory.
        if data is not None and "address" not in data and not is_elsewhere:
            hasher = blake3(field("modality", feature.modality))
            _absorb(hasher, [(name, data[name].data) for name in sorted(data)])
            _absorb(hasher, place.is_embed)
            digest = hasher.digest()
        # If one identifier has named two things, vLLM's caches may hold either under it.
        name = self._media.setdefault(feature.identifier, MediaName(digest))
        if name.digest != digest:
            name.digest = None
        self._media.move_to_end(feature.identifier)
        if len(self._media) > _REMEMBERED_MEDIA:
            self._media.popitem(last=False)
        return name


def has_shifted_positions(request: Any) -> bool:
    """vLLM lets a request that comes without its media say how far those moved its positions."""
    has_media = any(feature.modality != "prompt_embeds" for feature in request.mm_features)
    return not has_media and bool((request.kv_transfer_params or {}).get("mrope_position_delta"))


def isolate(request: Any) -> None:
    """Keeps its blocks from other requests in vLLM's own cache, as those would save them."""
    request.cache_salt = os.urandom(16).hex()
    hash_again(request)


def hash_again(request: Any) -> None:
    """For vLLM's own cache, after a change to the request's tokens or salt."""
    request.block_hashes.clear()
    request.update_block_hashes()


def _inputs(request: Any, tokens: list[int]) -> tuple[Any, Any]:
    if request.prompt_embeds is None:
        return tokens, None
    is_id = np.array(request.prompt_is_token_ids or [False] * len(tokens))
    return np.where(is_id, tokens, _EMBEDDED), request.prompt_embeds.detach().float().numpy()


def _absorb(hasher: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        hasher.update(field("tensor", f"{value.dtype}{list(value.shape)}"))
        hasher.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    elif isinstance(value, list | tuple):
        hasher.update(field("list", str(len(value))))
        for each in value:
            _absorb(hasher, each)
    elif isinstance(value, str | bytes | int | float | None):
        hasher.update(field("value", repr(value)))
    else:
        raise LayoutError(f"its media holds a {type(value).__name__}")

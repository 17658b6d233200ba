"""Shows on one model that a restored cache gives the logits of a cold run."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import torch
from transformers import DynamicCache

from kvferry.engines.transformers.contents import contents_of, length_of, new_cache
from kvferry.engines.transformers.passes import compute
from kvferry.engines.transformers.prefix_cache import PrefixCache
from kvferry.engines.transformers.support import context_tokens, language_model
from kvferry.errors import SettingsError
from kvferry.kv.keys import BLOCK_TOKENS
from kvferry.memory.headroom import headroom
from kvferry.settings import MIB, Settings
from kvferry.store.client import Store
from kvferry.store.server import StoreServer
from kvferry.transfer.listener import private_address

TOLERANCE = 1e-3
NEW_TOKENS = 8
_ROUNDING_MARGIN = 4
_LONGEST_TOKENS = 256, 4096  # at least and at most, unless three windows are longer
_BEYOND_TOKENS = 320  # so that the snapshots at the longer text's end do not serve

Step = Callable[[str], AbstractContextManager[None]]


class Check(msgspec.Struct):
    shared_tokens: int
    stored_tokens: int  # the length of the text that was saved
    restored_tokens: int
    replayed_tokens: int
    logit_difference: float
    rounding: float  # the same difference, for the model's own cache in two passes


class Report(msgspec.Struct):
    passed: bool
    verdict: str
    tolerance: float
    control_difference: float  # with the restored cache zeroed; it must exceed the tolerance
    bytes_per_token: float  # in the store, for the longest text
    checks: list[Check]


def verify(model: Any, lengths: Sequence[int], step: Step) -> Report:
    """Each length is restored once as a whole text, and once as the start of a longer one."""
    config = language_model(model).config
    context = context_tokens(config) or sys.maxsize
    lengths = _checked_lengths(config, context - BLOCK_TOKENS, lengths)
    longest = min(context, max(lengths) + _BEYOND_TOKENS)
    settings = Settings(memory=max(MIB, headroom().nbytes // 2))
    with (
        StoreServer([address := private_address()], settings) as server,
        Store(address, settings) as store,
        PrefixCache(model, store) as cache,
    ):
        trial, checks = _Trial(cache, longest), []
        for length in lengths:
            with step(f"Restoring {length:,} tokens from the end of a text"):
                trial.save(length)
                checks.append(trial.check(length, length))
        with step("Restoring a zeroed cache, which must fail"):
            control = trial.check(lengths[-1], lengths[-1], is_zeroed=True).logit_difference
        with step(f"Saving a text of {longest:,} tokens"):
            trial.save(longest)
        bytes_per_token = server.memory.status()["used_bytes"] / longest
        for length in lengths:
            with step(f"Restoring {length:,} tokens from within a longer text"):
                checks.append(trial.check(length, longest))
    is_exact_dtype = torch.finfo(model.dtype).bits >= torch.finfo(torch.float32).bits
    rounding = 0 if is_exact_dtype else max(check.rounding for check in checks)
    tolerance = max(TOLERANCE, _ROUNDING_MARGIN * rounding)
    fault = _fault(checks, control, tolerance)
    verdict = fault or f"every restored cache gave the cold run's logits, within {tolerance:.0e}"
    return Report(not fault, verdict, tolerance, control, bytes_per_token, checks)


def _checked_lengths(config: Any, most: int, lengths: Sequence[int]) -> list[int]:
    if wrong := [length for length in lengths if not 1 <= length <= most]:
        raise SettingsError(f"This model takes a --length from 1 to {most:,}, not {wrong[0]:,}.")
    if lengths:
        return sorted(set(lengths))
    windows = [getattr(layer, "sliding_window", 0) for layer in new_cache(config).layers]
    window = max(windows)
    edges = [BLOCK_TOKENS, 2 * BLOCK_TOKENS, *([window, 2 * window] if window else [])]
    around = {edge + offset for edge in edges for offset in (-1, 0, 1)}
    # Past the sum of the windows, exact replay starts after the first token.
    longest = max(3 * window, _LONGEST_TOKENS[0], min(sum(windows) + window, _LONGEST_TOKENS[1]))
    return sorted({min(length, most) for length in (*around, longest)})


def _fault(checks: list[Check], control: float, tolerance: float) -> str:
    for check in checks:
        if not check.logit_difference <= tolerance:
            return (
                f"after {check.shared_tokens:,} tokens the logits differ by "
                f"{check.logit_difference:.1e}. Do not use the cache with this model"
            )
    for check in checks:
        if check.restored_tokens <= check.shared_tokens - BLOCK_TOKENS:
            return (
                f"only {check.restored_tokens:,} of {check.shared_tokens:,} tokens came back, "
                "which proves nothing. Free some memory, or give a shorter --length"
            )
    if control <= tolerance:
        return "a zeroed cache passes too, which proves nothing. Try --dtype float32"
    return ""


class _Trial:
    def __init__(self, cache: PrefixCache, tokens: int) -> None:
        self._cache, self._model, self._inner = cache, cache.model, language_model(cache.model)
        generator = torch.Generator().manual_seed(0)
        self._vocabulary = self._model.get_input_embeddings().num_embeddings
        self._text = torch.randint(self._vocabulary, (1, tokens), generator=generator).to(
            self._inner.device
        )
        self._references: dict[int, tuple[torch.Tensor, float]] = {}

    def save(self, tokens: int) -> None:
        """Leaves only that many tokens of the text in the store."""
        self._cache.store.clear()
        ids = self._text[:, :tokens]
        past = self._load(ids)
        self._logits(ids, past)
        self._cache.save(ids, past)

    def check(self, shared: int, stored: int, *, is_zeroed: bool = False) -> Check:
        ending = (self._text[:, shared : shared + NEW_TOKENS] + 1) % self._vocabulary
        ids = torch.cat([self._text[:, :shared], ending], dim=1)
        if shared not in self._references:
            cold, own = self._logits(ids, self._empty()), self._empty()
            self._logits(ids[:, :shared], own)
            self._references[shared] = cold, _difference(cold, self._logits(ids, own))
        cold, rounding = self._references[shared]
        past = self._load(ids)
        for tensor in contents_of(past).tensors() if is_zeroed and length_of(past) else ():
            tensor.zero_()
        restored, replayed = length_of(past), self._cache.last.replayed_tokens
        difference = _difference(cold, self._logits(ids, past))
        return Check(shared, stored, restored, replayed, difference, rounding)

    def _load(self, ids: torch.Tensor) -> Any:
        return self._cache.load(ids, position_ids=torch.arange(ids.shape[1])[None])

    def _empty(self) -> Any:
        return DynamicCache(config=self._inner.config)

    def _logits(self, ids: torch.Tensor, past: Any) -> torch.Tensor:
        logits: torch.Tensor = compute(self._model, self._inner, ids[:, length_of(past) :], past)
        return logits


def _difference(one: torch.Tensor, other: torch.Tensor) -> float:
    return (one.double() - other.double()).abs().max().item()

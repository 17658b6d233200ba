"""What a call to `generate` will do, worked out by the model's own rules."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList
from transformers.generation.configuration_utils import GenerationMode

from kvferry.engines.transformers.batch import Row, check_input_ids

# Arguments that act on the logits or the output, and leave the KV values alone.
_HARMLESS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "logits_to_keep",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}
_PLAIN_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
_BEAM_MODES = GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE


class Generation:
    """`obstacle` is set if the call must run without the cache, and then nothing else is."""

    def __init__(self, model: Any, inner: Any, input_ids: Any, options: dict[str, Any]) -> None:
        if "base_model_prepare_inputs_for_generation" in vars(model):
            inner.generation_config = model.generation_config  # as PEFT's generate is about to do
        others = {name: value for name, value in options.items() if name not in _HARMLESS}
        config, extras = inner._prepare_generation_config(
            options.get("generation_config"), **others
        )
        self.obstacle = _obstacle(input_ids, config, extras)
        if self.obstacle:
            return
        mask = options.get("attention_mask")
        check_input_ids(input_ids)
        inner._prepare_special_tokens(config, mask is not None, device=input_ids.device)
        if mask is None:
            mask = inner._prepare_attention_mask_for_generation(input_ids, config, {})
        self.attention_mask, self.position_ids = mask, mask.long().cumsum(-1) - 1
        # generate takes a cache or the name of one, but not both.
        self.overrides: dict[str, Any] = {}
        if config.cache_implementation:
            self.overrides["cache_implementation"] = None
        self._processors = options.get("logits_processor") or []
        self.copies = max(config.num_beams, config.num_return_sequences)
        self._columns = input_ids.shape[1]
        self._has_beams = config.get_generation_mode() in _BEAM_MODES
        self._end_tokens = (
            [] if config._eos_token_tensor is None else config._eos_token_tensor.cpu()
        )

    def time_prefill(self, note: Callable[[float], None]) -> None:
        """`note` gets the seconds from now to the first logits."""
        began = [time.perf_counter()]

        def watch(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if began:
                scores[0, 0].item()  # waits for a GPU, as generate is about to
                note(time.perf_counter() - began.pop())
            return scores

        self.overrides["logits_processor"] = LogitsProcessorList([*self._processors, watch])

    def replies(self, prompts: list[Row], output: Any) -> Iterator[tuple[int, Row]]:
        """Rows of the cache, each with its prompt and its reply up to the first end token."""
        if self._has_beams:  # the cache holds the last beams, which need not be those returned
            return
        sequences = output if isinstance(output, torch.Tensor) else output.sequences
        for index, reply in enumerate(sequences[:, self._columns :].cpu().numpy()):
            row = prompts[index // self.copies]
            if row.stop == self._columns and len(reply) > 1:  # the last token has no KV yet
                length = np.append(np.isin(reply, self._end_tokens), True).argmax() + 1
                yield index, Row(row.start, np.concatenate([row.tokens, reply[:length]]))


def _obstacle(input_ids: Any, config: Any, extras: dict[str, Any]) -> str | None:
    if unknown := sorted(name for name, value in extras.items() if value is not None):
        return f"generate was given {', '.join(unknown)}"
    if input_ids is None:
        return "generate was given no input_ids"
    if (mode := config.get_generation_mode()) not in (*_PLAIN_MODES, *_BEAM_MODES):
        return f"generate uses {mode.value}"
    if not config.use_cache:
        return "use_cache is off; pass use_cache=True"
    if config.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation is {config.cache_implementation!r}"
    return "token_healing changes the prompt" if config.token_healing else None

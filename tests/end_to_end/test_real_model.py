import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvferry.cli.demo_command import DEFAULT_MODEL
from kvferry.demo.document import QUESTIONS, handbook
from kvferry.engines.transformers import PrefixCache
from tests.support.models import TOLERANCE, logit_gap, reused_exactly, run

pytestmark = pytest.mark.slow


def test_a_padded_batch_of_chats_over_two_turns_with_a_control():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": f"{handbook(3)}\n{question}"}] for question in QUESTIONS]

    def encode():
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        return tokenizer.apply_chat_template(chats, **options)

    with PrefixCache(model) as cache:
        first = encode()
        replies = cache.generate(**first, max_new_tokens=40)[:, first.input_ids.shape[1] :]
        for chat, reply in zip(chats, replies, strict=True):
            text = tokenizer.decode(reply, skip_special_tokens=True)
            chat += [{"role": "assistant", "content": text}, {"role": "user", "content": "Why?"}]
        second = encode()
        assert reused_exactly(cache, **second) > first.attention_mask.sum()

        alone = second.input_ids[:1, second.attention_mask[0] == 1]
        damaged = cache.load(alone)
        damaged.layers[5].values.zero_()
        assert (
            logit_gap(run(model, alone, 1, cache=damaged), run(model, alone, 1)) > 100 * TOLERANCE
        )

"""One of the demo's model processes."""

import gc
import time
from typing import Any

import torch
from transformers import AutoTokenizer, StoppingCriteriaList

from kvferry.cache.prefix import Reuse
from kvferry.demo.answer import Answer
from kvferry.demo.document import handbook
from kvferry.demo.models import load_model
from kvferry.engines.transformers import PrefixCache

DOCUMENT_TOKENS = 2048
REPLY_TOKENS = 24
_QUESTION_ROOM_TOKENS = 128


class Engine:
    def load(self, model_name: str, store_address: str) -> None:
        self.model = load_model(model_name)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
        self.cache = PrefixCache(self.model, store_address)
        context = getattr(self.model.config, "max_position_embeddings", 2 * DOCUMENT_TOKENS)
        length = min(DOCUMENT_TOKENS, context - _QUESTION_ROOM_TOKENS)
        tokens = self.tokenizer.encode(
            handbook(), add_special_tokens=False, truncation=True, max_length=length
        )
        self.document = str(self.tokenizer.decode(tokens)).rpartition("\n")[0]
        self._generate(self.model.generate, torch.tensor([tokens[:16]]), 2)  # to warm up
        # As serving engines do: a full collection of torch's objects would stall a run for 0.3 s.
        gc.freeze()

    def cold(self, question: str) -> Answer:
        return self._generate(self.model.generate, self._prompt(question), REPLY_TOKENS)

    def prefill(self, question: str) -> tuple[str, float]:
        prompt, start = self._prompt(question), time.perf_counter()
        return self.cache.prefill(prompt).ticket, time.perf_counter() - start

    def answer(self, question: str, ticket: str | None) -> Answer:
        prompt = self._prompt(question)
        answer = self._generate(self.cache.generate, prompt, REPLY_TOKENS, ticket=ticket)
        answer.reuse = self.cache.last
        return answer

    def _prompt(self, question: str) -> Any:
        text = f"{self.document}\n\n{question}"
        if not self.tokenizer.chat_template:
            return self.tokenizer(f"{text}\nAnswer:", return_tensors="pt").input_ids
        messages = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).input_ids

    def _generate(self, generate: Any, prompt: Any, new_tokens: int, **options: Any) -> Answer:
        token_times = []

        def note_time(*_: object, **__: object) -> torch.Tensor:
            token_times.append(time.perf_counter())
            return torch.tensor([False])

        start = time.perf_counter()
        output = generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            stopping_criteria=StoppingCriteriaList([note_time]),
            pad_token_id=self.tokenizer.eos_token_id,
            **options,
        )
        text = self.tokenizer.decode(
            output.sequences[0, prompt.shape[1] :], skip_special_tokens=True
        )
        logits = output.logits[0][0].tolist()
        return Answer(text.strip(), token_times[0] - start, logits, Reuse(prompt.shape[1]))

"""The demo's steps. This process only directs: the store and each model have their own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import msgspec
import numpy as np

from kvferry.bench.worker import Worker, factory_name
from kvferry.demo.answer import Answer
from kvferry.demo.document import QUESTIONS
from kvferry.errors import KVFerryError
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.listener import private_address

_ENGINE = "kvferry.demo.engine:Engine"
# Idle OpenMP threads would otherwise spin, taking cores from the process whose turn it is.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "GOMP_SPINCOUNT": "10000"}


class Run(msgspec.Struct):
    name: str
    question: str
    answer: str
    first_token_s: float
    prompt_tokens: int
    reused_tokens: int
    link: str | None
    link_reason: str
    gb_per_s: float | None
    logit_difference: float | None  # the largest, against the cold run's first token
    same_answer: bool | None


class Report(msgspec.Struct):
    model: str
    prefill_s: float
    runs: list[Run]


class DemoStore:
    def __init__(self) -> None:
        self._server = StoreServer(
            [private_address()], load_settings({"disk": "", "object_store": ""})
        )

    def address(self) -> str:
        return self._server.addresses[0]


def run_demo(model: str, step: Callable[[str], AbstractContextManager[None]]) -> Report:
    with ExitStack() as processes:
        with step("Starting a store"):
            address = processes.enter_context(Worker(factory_name(DemoStore))).address()
        engines = []
        for role in ("first", "prefill", "decode"):
            with step(f"Loading {model} into the {role} process"):
                engines.append(processes.enter_context(Worker(_ENGINE, env=_QUIET)))
                engines[-1].load(model, address)
        first, prefill, decode = engines
        colds = []
        for number, question in enumerate(QUESTIONS, 1):
            with step(f"Question {number}, cold: the first process computes the whole document"):
                colds.append(msgspec.convert(first.cold(question), Answer))
        with step("Question 1: the prefill process computes the prompt and offers its KV cache"):
            ticket, prefill_s = prefill.prefill(QUESTIONS[0])
        with step("Question 1: the decode process pulls it and answers"):
            handed = msgspec.convert(decode.answer(QUESTIONS[0], ticket), Answer)
        with step("Question 2: the first process finds the document in the store"):
            stored = msgspec.convert(first.answer(QUESTIONS[1], None), Answer)
    runs = [
        _summary("cold", QUESTIONS[0], colds[0], None),
        _summary("hand-off", QUESTIONS[0], handed, colds[0]),
        _summary("cold", QUESTIONS[1], colds[1], None),
        _summary("store", QUESTIONS[1], stored, colds[1]),
    ]
    return Report(model, prefill_s, runs)


def _summary(name: str, question: str, answer: Answer, cold: Answer | None) -> Run:
    reuse = answer.reuse
    if cold and reuse.source != name:
        raise KVFerryError(f"The {name} was not used. The warning above names the cause.")
    return Run(
        name=name,
        question=question,
        answer=answer.text,
        first_token_s=answer.first_token_s,
        prompt_tokens=reuse.prompt_tokens,
        reused_tokens=reuse.reused_tokens,
        link=reuse.link,
        link_reason=reuse.link_reason,
        gb_per_s=reuse.nbytes / reuse.seconds / 1e9 if cold else None,
        logit_difference=_largest_difference(answer, cold) if cold else None,
        same_answer=answer.text == cold.text if cold else None,
    )


def _largest_difference(one: Answer, other: Answer) -> float:
    return float(np.abs(np.subtract(one.first_logits, other.first_logits)).max())

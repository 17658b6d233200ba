"""The connector's own time in a step of a real engine, while all of its requests only decode."""

import functools
import inspect
import os
import random
import time

from benchmarks.vllm_servers import ENVIRONMENT, MODEL, kvferry_config

PROMPT_TOKENS, STEPS = 8, 20


class Stopwatch:
    """Adds up the time spent in every hook of one connector."""

    def __init__(self, connector):
        self.seconds = 0.0
        for name, _ in inspect.getmembers(type(connector), inspect.isfunction):
            if not name.startswith("_"):
                setattr(connector, name, functools.partial(self._time, getattr(connector, name)))

    def _time(self, hook, *args, **kwargs):
        began, before = time.perf_counter(), self.seconds
        result = hook(*args, **kwargs)
        self.seconds = before + time.perf_counter() - began  # a hook may call another
        return result


def step_times(counts):
    """For each number of requests, the seconds of each step in the scheduler and in the worker."""
    os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    from vllm import LLM, SamplingParams
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    engine = LLM(
        MODEL, dtype="float32", enforce_eager=True, block_size=32, max_model_len=64,
        max_num_seqs=max(counts), kv_cache_memory_bytes=(max(counts) + 2) * 3 * 2**20,
        gpu_memory_utilization=0.1, kv_transfer_config=kvferry_config(),
    ).llm_engine  # fmt: skip
    scheduler = engine.engine_core.engine_core.scheduler
    watches = Stopwatch(scheduler.connector), Stopwatch(get_kv_transfer_group())
    sampling = SamplingParams(max_tokens=50, ignore_eos=True)
    for count in counts:
        names = [f"{count}-{number}" for number in range(count)]
        for name in names:
            prompt = random.choices(range(100, 1000), k=PROMPT_TOKENS)
            engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        while len(engine.step()) < count:
            pass
        engine.step()
        steps = []
        for _ in range(STEPS):
            for watch in watches:
                watch.seconds = 0.0
            if len(engine.step()) != count:
                raise SystemExit(f"A step did not run all {count} requests.")
            steps.append([watch.seconds for watch in watches])
        engine.abort_request(names)
        yield count, list(zip(*steps, strict=True))

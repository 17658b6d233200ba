"""Times the first token in vLLM on a GPU, beside vLLM's own connectors for host memory.

The model is Llama-8B's shape with random weights. It needs vLLM for CUDA, and no network.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks.vllm_servers import ENVIRONMENT, kvferry_config
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker
from kvferry.settings import GIB, KIB

VOCABULARY, TOKEN_BYTES, BLOCK_TOKENS = 512, 128 * KIB, 16
PEERS = "OffloadingConnector", "SimpleCPUOffloadConnector"
REPEATS, SAVE_S = 5, 0.15


def save_model(folder):
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=1 << 17,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


class Engine:
    def __init__(self, model, transfer, longest, flags):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        room = longest + 2 * BLOCK_TOKENS
        self._llm = LLM(
            model,
            skip_tokenizer_init=True,
            max_model_len=room,
            max_num_seqs=8,
            max_logprobs=-1,
            block_size=BLOCK_TOKENS,
            kv_cache_memory_bytes=(room + 4 * BLOCK_TOKENS) * TOKEN_BYTES,
            gpu_memory_utilization=0.2,
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
            **flags,
        )

    def first_token(self, tokens, seed):
        """Seconds, cached tokens and every log-probability. One token is always left to compute."""
        from vllm import SamplingParams

        prompt = np.random.default_rng([tokens, seed]).integers(VOCABULARY, size=tokens + 1)
        inputs = {"prompt_token_ids": prompt.tolist()}
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
        began = time.perf_counter()
        (output,) = self._llm.generate(inputs, sampling, use_tqdm=False)
        seconds, (step,) = time.perf_counter() - began, output.outputs[0].logprobs
        return seconds, output.num_cached_tokens, [step[token].logprob for token in sorted(step)]

    def forget(self):
        """Lets the saves end, some of which need another step, and empties the GPU's cache."""
        for _ in range(100):
            self.first_token(1, 0)
            time.sleep(SAVE_S)
            self.first_token(1, 0)
            if self._llm.reset_prefix_cache():
                return
        raise TimeoutError("the engine's blocks are still in use")

    def close(self):
        """Its core is another process, which would outlive a kill of this one."""
        self._llm.llm_engine.engine_core.shutdown()


def measure(engine, tokens, seed):
    """Seconds for a miss, a hit on the GPU and a hit in the connector, with equal outputs."""
    miss_s, cached, _ = engine.first_token(tokens, seed)
    assert cached == 0
    time.sleep(SAVE_S)
    own_s, cached, expected = engine.first_token(tokens, seed)
    assert cached == tokens
    engine.forget()
    engine.first_token(tokens, seed + 1000)  # or the freed blocks would still hold the right KV
    engine.forget()
    hit_s, cached, found = engine.first_token(tokens, seed)
    assert cached == tokens, f"only {cached} of {tokens} tokens were loaded"
    assert found == expected
    engine.forget()
    return miss_s, own_s, hit_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096, 16384])
    parser.add_argument("--flags", type=json.loads, default={}, help="for vLLM's LLM(), as JSON")
    arguments = parser.parse_args()
    longest = max(arguments.tokens)
    host_bytes = max(GIB, 3 * longest * TOKEN_BYTES)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        address = f"unix://{folder}/store.sock"
        stack.enter_context(serve("--listen", address, "--memory", str(host_bytes)))
        save_model(model := f"{folder}/model")
        extra = {
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": host_bytes},
        }
        configs = {"kvferry": kvferry_config(store=address)}
        configs |= {name: {"kv_connector": name, **extra} for name in PEERS}
        quiet = ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "WARNING"}

        def start(config):
            details = model, config, longest, arguments.flags
            engine = stack.enter_context(Worker("benchmarks.vllm_gpu:Engine", *details, env=quiet))
            stack.callback(engine.close)
            return engine

        with ThreadPoolExecutor() as threads:
            engines = dict(zip(configs, threads.map(start, configs.values()), strict=True))
        print("| Tokens | Connector | Miss, ms | Hit on the GPU, ms | Hit in host memory, ms |")
        print("|---:|---|---:|---:|---:|")
        for tokens in arguments.tokens:
            for name, engine in engines.items():
                _, *runs = (measure(engine, tokens, seed) for seed in range(1 + REPEATS))
                times = (f"{1e3 * statistics.median(each):.1f}" for each in zip(*runs, strict=True))
                print(f"| {tokens:,} | {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()

"""Real vLLM engines, each in a process of its own, that start within seconds."""

import logging
import multiprocessing
import os
import signal
import tempfile
import traceback
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.vllm_servers import kvferry_config

TOLERANCE = 2e-3  # in log-probability; another TP size alone moves it by about 1e-4
# Importing vLLM can initialize CUDA, which a forked process cannot use.
_FORKS = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_FORKS.set_forkserver_preload(["tests.vllm.support.preload"])


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: np.ndarray  # of the whole vocabulary, at each step
    cached: int
    params: dict | None
    loads: list[str]  # the connector's line for each load on a rank in the engine's process

    def distance(self, other):
        return float(np.abs(self.logprobs - other.logprobs).max())

    def agrees_with(self, other):
        return self.tokens == other.tokens and self.distance(other) < TOLERANCE


class Engine:
    """Calls on it run in its process. With `store=None` it has no connector."""

    def __init__(self, model, store, settings=None, environment=None, **arguments):
        if store is not None:
            arguments["kv_transfer_config"] = kvferry_config(store=store or None, **settings or {})
        self._pipe, theirs = _FORKS.Pipe()
        environment = {"TMPDIR": os.environ["TMPDIR"]} | (environment or {})
        self.process = _FORKS.Process(target=_serve, args=(theirs, environment, model, arguments))
        self.process.start()
        theirs.close()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._pipe.send((name, args, kwargs))
            error, result = self._pipe.recv()
            assert not error, error
            return result

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _serve(pipe, environment, model, arguments):
    os.setsid()
    os.environ |= environment
    tempfile.tempdir = None  # the parent remembers the first test's folder
    try:
        engine = _InProcess(model, arguments)
        while True:
            while engine.core.scheduler.has_requests() and not pipe.poll(0.001):
                engine.engine.step()  # as a server's loop does
            name, args, kwargs = pipe.recv()
            pipe.send((None, getattr(engine, name)(*args, **kwargs)))
    except Exception:  # noqa: BLE001 - the test fails with it
        pipe.send((traceback.format_exc(), None))
        pipe.recv()


class _InProcess(logging.Handler):
    def __init__(self, model, arguments):
        from vllm.config import KVTransferConfig, PoolerConfig
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.engine.llm_engine import LLMEngine

        super().__init__()
        self._lines, self._count = [], 0
        logging.getLogger("kvferry").addHandler(self)
        logging.getLogger("kvferry").setLevel(logging.DEBUG)
        if transfer := arguments.get("kv_transfer_config"):
            arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "max_model_len": 2048,
            "max_num_seqs": 8,
            "max_logprobs": -1,
            "block_size": 32,
            "kv_cache_memory_bytes": 32 << 20,
            "gpu_memory_utilization": 0.1,
        }
        if pooling_type := arguments.pop("pooling_type", None):
            arguments["pooler_config"] = PoolerConfig(seq_pooling_type=pooling_type)
            arguments |= {"runner": "pooling", "convert": "embed"}
        config = EngineArgs(model=model, **defaults | arguments).create_engine_config()
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        self.engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self.core = self.engine.engine_core.engine_core

    def emit(self, record):
        self._lines.append(self.format(record))

    def log(self):
        return "\n".join(self._lines)

    def generate(self, prompt, max_tokens=4, params=None, lora=None, **fields):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        extra = {"kv_transfer_params": params} if params else None
        sampling = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=-1, extra_args=extra
        )
        self._count, first_line = self._count + 1, len(self._lines)
        inputs = fields if prompt is None else {"prompt_token_ids": prompt, **fields}
        adapter = lora and LoRARequest(*lora)
        self.engine.add_request(str(self._count), inputs, sampling, lora_request=adapter)
        output = self._await_output()
        completion = output.outputs[0]
        table = [[step[token].logprob for token in sorted(step)] for step in completion.logprobs]
        loads = [line for line in self._lines[first_line:] if line.startswith("Loaded")]
        cached, params = output.num_cached_tokens, output.kv_transfer_params
        if params:  # or the decode engine would report the prefill engine's hit as its own
            del params["remote_prefill_cached_tokens"]
        return Reply(list(completion.token_ids), np.array(table), cached, params, loads)

    def embed(self, prompt):
        from vllm import PoolingParams

        self._count += 1
        inputs = {"prompt_token_ids": prompt}
        self.engine.add_request(str(self._count), inputs, PoolingParams(task="embed"))
        return self._await_output().outputs.data.numpy()

    def count_cached_tokens(self, prompt):
        """Serve `prompt` without asking for log-probabilities, which may be NaN."""
        from vllm import SamplingParams

        self._count += 1
        sampling = SamplingParams(temperature=0, max_tokens=1)
        self.engine.add_request(str(self._count), {"prompt_token_ids": prompt}, sampling)
        return self._await_output().num_cached_tokens

    def _await_output(self):
        while not (outputs := [output for output in self.engine.step() if output.finished]):
            pass
        (output,) = outputs
        return output

    def settle(self):
        """Steps until every save has ended, then empties vLLM's own cache."""
        connector = self.core.scheduler.connector
        while connector and connector._scheduler._saves.active_count:
            with patch.object(connector, "has_pending_push_work", lambda: True):
                self.engine.step()
        return self.engine.reset_prefix_cache()

    def block_size(self):
        return self.core.scheduler.block_size

    def load_zeros(self):
        from kvferry.kv.spans import total_bytes
        from kvferry.memory.sites import wipe
        from kvferry.transfer import borrowing

        def read_zeros(session, route, loan, target, *rest, read=borrowing.read):
            read(session, route, loan, target, *rest)
            nbytes = total_bytes(target.spans)
            wipe(target, nbytes if nbytes > 4096 else 0)

        borrowing.read = read_zeros

    def die_in_next_load(self):
        from kvferry.transfer import borrowing

        borrowing.copy = lambda *args: os.kill(os.getpid(), signal.SIGKILL)

    def captured_graphs(self):
        from vllm.compilation.counter import compilation_counter

        return compilation_counter.num_cudagraph_captured

    def sleep_and_wake(self):
        self.engine.sleep(1)
        self.engine.wake_up()

    def used_blocks(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def rpc(self, method, *args, **kwargs):
        return self.engine.collective_rpc(method, args=args, kwargs=kwargs)

"""vLLM's real engine core, scheduler and block pool, with workers that only check and write KV."""

import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import pickle
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec
import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import core
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from benchmarks.vllm_servers import kvferry_config
from kvferry.engines.vllm import KVFerryConnector
from tests.vllm.support.checkpoints import VOCABULARY
from tests.vllm.support.pages import Attention, Recurrent

NO_LOOKUP = {"max_load_tokens": 0}  # with these parameters, the next step schedules a request


@dataclasses.dataclass(frozen=True)
class Plan:
    layers: tuple = ("full",) * 4  # the kind of each
    heads: int = 2
    state_groups: int = 1
    tp: int = 1
    cuts: tuple = ()  # the first layer of each later pipeline stage
    backend: str = "FLASH_ATTN"
    layout: str = "LBHNC"
    is_nvfp4: bool = False
    block: int = 16
    kernel_block: int | None = None
    blocks: int = 400
    max_tokens: int = 1024
    step_tokens: int = 1024
    prefix_caching: bool = True
    is_async: bool = False
    checkpoints: bool = False  # of a recurrent state, from inside a step
    kv_dtype: str = "auto"
    scale: float = 1.0


class WrongKVError(AssertionError):
    pass


class Reply(NamedTuple):
    tokens: list[int]
    loaded: int  # through the connector
    computed: int  # of the prompt
    params: dict | None


@functools.cache
def _base_config(checkpoint, has_draft):
    draft = {"method": "eagle", "model": checkpoint, "num_speculative_tokens": 2}
    arguments = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    arguments["speculative_config"] = draft if has_draft else None
    with patch("vllm.triton_utils.HAS_TRITON", True):  # a CPU engine asks, but no kernel runs
        return EngineArgs(model=checkpoint, max_num_seqs=256, **arguments).create_engine_config()


def _config(checkpoint, plan, settings):
    config = copy.deepcopy(_base_config(checkpoint, "draft" in plan.layers))
    config.instance_id = str(time.time_ns())
    config.kv_transfer_config = KVTransferConfig(**kvferry_config(**settings))
    config.model_config.max_model_len = plan.max_tokens
    cache, scheduler, parallel = (
        config.cache_config,
        config.scheduler_config,
        config.parallel_config,
    )
    cache.block_size = cache.mamba_block_size = plan.block
    cache.num_gpu_blocks_override, cache.enable_prefix_caching = plan.blocks, plan.prefix_caching
    cache.mamba_cache_mode = "align" if plan.prefix_caching else "none"
    cache.kv_cache_layout, cache.cache_dtype = plan.layout, plan.kv_dtype
    scheduler.max_num_batched_tokens = scheduler.max_num_scheduled_tokens = plan.step_tokens
    scheduler.async_scheduling, scheduler.disable_hybrid_kv_cache_manager = plan.is_async, False
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = plan.tp, len(plan.cuts) + 1
    parallel.world_size = plan.tp * (len(plan.cuts) + 1)
    return config


class Worker(WorkerBase):
    def __init__(self, config, plan, rank):
        self.vllm_config, self.plan, self.rank = copy.deepcopy(config), plan, rank
        self.stage, self.tp_rank = divmod(rank, plan.tp)
        edges = (0, *plan.cuts, len(plan.layers))
        self.model, self.layers = torch.nn.ModuleList(), {}
        self.model.weight = torch.nn.Parameter(torch.ones(4), requires_grad=False)
        for number in range(edges[self.stage], edges[self.stage + 1]):
            kind = plan.layers[number]
            layer = (Recurrent if kind.isupper() else Attention)(kind, number, plan, self.tp_rank)
            self.model.append(torch.nn.ModuleList([layer]))
            self.layers[f"model.layers.{number}.{'mixer' if kind.isupper() else 'attn'}"] = layer
        self.vllm_config.compilation_config.static_forward_context = self.layers
        self.adapters = {}  # by id: the bytes that were loaded
        self.model_runner = SimpleNamespace(
            lora_manager=SimpleNamespace(_load_adapter=_read_adapter)
        )

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def get_kv_cache_spec(self):
        return {name: layer.spec() for name, layer in self.layers.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec  # its name where groups have managers

    def get_supported_kv_cache_layouts(self):
        return [self.plan.layout]

    def determine_available_memory(self):
        return 1 << 30

    def _do_nothing(self, *_, **__):
        pass

    set_kv_cache_layout = load_model = reset_weights = start_weight_update = _do_nothing
    sleep = wake_up = discard = reset_encoder_cache = synchronize_device = _do_nothing

    def reload_weights(self):
        self.model.weight += 1

    def initialize_from_config(self, configs):
        config = self.cache = configs[self.rank]
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(self.vllm_config, role, config)
        split = self.plan.kernel_block and [self.plan.kernel_block] * len(config.kv_cache_groups)
        with self.connector.get_mem_pool_context() or nullcontext():
            device, layout = torch.device("cpu"), KVCacheLayout[self.plan.layout]
            self.tensors = allocate_kv_cache(config, device, layout, split)
        for name, layer in self.layers.items():
            layer.bind(self.tensors[name])
        self.connector.register_kv_caches(self.tensors)

    def get_kv_connector_handshake_metadata(self):
        return {(self.stage, self.tp_rank): self.connector.get_handshake_metadata()}

    def execute_model(self, output, batch):
        """In the order of vLLM's second model runner, which clears blocks before any hook."""
        connector = self.connector
        for tensor in self.tensors.values() if output.new_block_ids_to_zero else ():
            tensor[output.new_block_ids_to_zero] = 0
        connector.handle_preemptions(output.kv_connector_metadata)
        connector.bind_connector_metadata(output.kv_connector_metadata)
        exports = getattr(output, "mamba_prefill_checkpoints", None) or {}
        for request_id, tables, hashes, start, *rest in batch:
            for number, group in enumerate(self.cache.kv_cache_groups):
                for name in group.layer_names:
                    if not self.layers[name].forward(tables[number], hashes, start, *rest):
                        raise WrongKVError(f"Request {request_id} read wrong KV in {name}.")
                    if export := exports.get(number, {}).get(request_id):
                        self.layers[name].export(export[1], hashes, start + export[0])
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        reports = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
        )
        connector.clear_connector_metadata()
        return reports


def _read_adapter(request):
    return Path(request.lora_path, "adapter_model.safetensors").read_bytes()


def _sent(value):
    return pickle.loads(pickle.dumps(value))


def output_of(names, sampled, reports):
    fields = {"req_ids": names, "sampled_token_ids": sampled, "kv_connector_output": reports}
    if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
        fields["req_id_to_index"] = {name: at for at, name in enumerate(names)}
    return ModelRunnerOutput(**fields)


def _done(value):
    future = Future()
    future.set_result(value)
    return future


class _Executor(Executor):
    plan = engine = None

    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.workers = [Worker(self.vllm_config, self.plan, rank) for rank in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return _sent([getattr(each, method)(*_sent(args), **kwargs or {}) for each in self.workers])

    def compile_or_warm_up_model(self):
        pass

    def check_health(self):
        pass

    def execute_model(self, output, non_block=False):
        batch, sampled = self.engine.prepare(output)
        names = list(output.num_scheduled_tokens)
        sent = copy.copy(output)
        replies = []
        for worker in self.workers:
            sent.kv_connector_metadata = _sent(output.kv_connector_metadata)
            reports = _sent(worker.execute_model(sent, batch))
            replies.append(output_of(names, sampled, reports))
        result = self.kv_output_aggregator.aggregate(replies)
        result.num_nans_in_logits = {name: self.engine.nan_counts.pop(name, 0) for name in names}
        self._latest = _done(result)
        return self._latest

    def sample_tokens(self, grammar_output, non_block=False):
        return self._latest

    def take_draft_token_ids(self):
        return self.engine.drafts


class _Text:
    """A request's tokens as a model sees them: the hash of each prefix."""

    def __init__(self, request, seed):
        self.hashes, self._seed = [], seed
        self._extras = {}
        for feature in request.mm_features:
            self._extras[feature.mm_position.offset] = feature.data["pixels"].data.tolist()
        for at, row in enumerate([] if request.prompt_embeds is None else request.prompt_embeds):
            self._extras[at] = row.tolist()
        for token in request.all_token_ids[: request.num_prompt_tokens]:
            self._append(token)

    def token_after(self, position):
        return 3 + self.up_to(position + 1)[position].item() % (VOCABULARY - 3)

    def up_to(self, length):
        while len(self.hashes) < length:
            self._append(self.token_after(len(self.hashes) - 1))
        return np.array(self.hashes[:length], np.uint64)

    def _append(self, token):
        before = self.hashes[-1] if self.hashes else self._seed
        text = repr((before, token, self._extras.get(len(self.hashes)))).encode()
        self.hashes.append(int.from_bytes(hashlib.blake2b(text, digest_size=7).digest()))


class Engine:
    """Any step in which a request reads a wrong byte of KV raises WrongKVError."""

    def __init__(self, checkpoint, plan, configure=lambda config: None, **settings):
        self.plan, self._names, self._texts, self._replies = plan, itertools.count(), {}, {}
        self._weights = Path(checkpoint, "model.safetensors").read_bytes()[-64:]
        config = _config(checkpoint, plan, settings)
        configure(config)
        executor = type("Ours", (_Executor,), {"plan": plan, "engine": self})
        # These two are for a process that runs one engine for its whole life.
        with patch.multiple(core, freeze_gc_heap=lambda: None, enable_envs_cache=lambda: None):
            self.core = core.EngineCore(config, executor, True)  # with statistics
        self.scheduler, self.workers = self.core.scheduler, self.core.model_executor.workers
        self.connector, self.drafts = self.scheduler.connector, None
        children = getattr(self.connector, "_connectors", [self.connector])
        (self.scheduler_side,) = (
            child._scheduler for child in children if isinstance(child, KVFerryConnector)
        )
        self.nan_counts = {}  # by request: the NaN logits of its next step
        self.stats = []  # each step's, as vLLM's front end gets them
        self.pool = self.scheduler.kv_cache_manager.block_pool

    def close(self):
        for connector in self.connector, *(worker.connector for worker in self.workers):
            connector.shutdown()

    def add(self, prompt, max_tokens=2, params=None, sampling=None, name=None, **fields):
        extra = {"kv_transfer_params": params} if params is not None else None
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        name, hasher = name or f"request-{next(self._names)}", self.core.request_block_hasher
        self._replies[name] = SimpleNamespace(
            tokens=[], first=None, computed=0, params=None, is_done=False, local=0
        )
        self.core.add_request(Request(name, prompt, sampling, None, block_hasher=hasher, **fields))
        return name

    def abort(self, name):
        self.core.abort_requests([name])
        self._replies[name].is_done = True

    def step(self):
        outputs, has_run = self.core.step_fn()
        self.core.post_step(has_run)
        if outputs and (stats := outputs[0].scheduler_stats) and stats.kv_connector_stats:
            self.stats.append(
                msgspec.msgpack.decode(msgspec.msgpack.encode(stats.kv_connector_stats))
            )
        for output in outputs[0].outputs if outputs else ():
            reply = self._replies[output.request_id]
            reply.tokens += output.new_token_ids
            reply.params, reply.is_done = output.kv_transfer_params, output.finished
            assert str(output.finish_reason) != "error"
        if not has_run:
            time.sleep(0.0005)

    def run_until(self, condition, timeout_s=20):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "the engine never got there"
            self.step()

    def is_done(self, name):
        return self._replies[name].is_done

    def params(self, name):
        return self._replies[name].params

    def reply(self, name):
        self.run_until(lambda: self.is_done(name))
        reply = self._replies[name]
        return Reply(reply.tokens, reply.first - reply.local, reply.computed, reply.params)

    def generate(self, *args, **kwargs):
        return self.reply(self.add(*args, **kwargs))

    def prefill(self, prompt, **fields):
        return self.generate(prompt, 1, {"do_remote_decode": True}, **fields).params

    def pending_saves(self):
        return self.scheduler_side._saves.active_count

    def count_failed_saves(self):
        return sum((Counter(stats["failed_saves"]) for stats in self.stats), Counter())

    def wait_for_saves(self):
        """Steps without scheduling any request, until every save has ended."""
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        self.settle()
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def settle(self):
        """Steps until every save has ended. An idle engine would hear of that only later."""
        with patch.object(self.connector, "has_pending_push_work", lambda: True):
            self.run_until(lambda: not self.pending_saves())
        self.run_until(lambda: not self.core.batch_queue)

    def forget(self):
        """Empties vLLM's own cache, so that a hit can come only from the connector."""
        self.settle()
        assert self.core.reset_prefix_cache()

    def used_blocks(self):
        return self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks()

    def prepare(self, output):
        """What a model runner would work out: each request's inputs, and the tokens sampled."""
        cached = output.scheduled_cached_reqs
        starts = {each.req_id: each.num_computed_tokens for each in output.scheduled_new_reqs}
        starts |= dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        batch, sampled, self.drafts = [], [], DraftTokenIds([], [])
        for name, count in output.num_scheduled_tokens.items():
            request, start, stop = self.scheduler.requests[name], starts[name], starts[name] + count
            text, reply = self._text(request), self._replies[name]
            drafts = output.scheduled_spec_decode_tokens.get(name, [])
            sure = stop - len(drafts)
            right = [text.token_after(at) for at in range(sure - 1, stop)]
            accepted = [*map(int.__eq__, drafts, right), False].index(False)
            known = text.up_to(stop + 1)
            hashes = np.stack([known[:-1], known[1:]])  # up to each token, and up to the next
            hashes[:, sure + accepted :] = 0  # what a rejected draft leaves behind
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            batch.append((name, tables, hashes, start, stop, request.replay_start))
            is_sampling = sure >= request.num_tokens
            sampled.append(right[: accepted + 1] if is_sampling else [])
            if is_sampling:  # one good draft, then a bad one
                self.drafts.req_ids.append(name)
                self.drafts.draft_token_ids.append([text.token_after(sure + accepted), 0])
            reply.computed += max(0, min(stop, request.num_prompt_tokens) - start)
            if reply.first is None:
                reply.first, reply.local = start, request.prefill_stats.num_local_cached_tokens
        return batch, sampled

    def _text(self, request):
        adapter = None
        if lora := request.lora_request:
            for worker in self.workers:
                if lora.lora_int_id not in worker.adapters or lora.load_inplace:
                    loaded = worker.model_runner.lora_manager._load_adapter(lora)
                    worker.adapters[lora.lora_int_id] = loaded
            adapter = self.workers[0].adapters[lora.lora_int_id]
        if request.request_id not in self._texts:
            version = self.workers[0].model.weight.tolist()
            self._texts[request.request_id] = _Text(request, (self._weights, version, adapter))
        return self._texts[request.request_id]

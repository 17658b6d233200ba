"""The connector in a worker: it describes this rank's memory, and passes jobs to the cache."""

import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvferry.cache.jobs import Job, Load, Save
from kvferry.cache.manifest import Endpoint
from kvferry.cache.rank import RankCache
from kvferry.cache.sharing import SharedPrefixes
from kvferry.cache.tilings import TilingList
from kvferry.cluster.connect import open_store
from kvferry.engines.vllm import modules
from kvferry.engines.vllm.allocation import SharedAllocation
from kvferry.engines.vllm.identity import UnidentifiedError, identify
from kvferry.engines.vllm.layouts import describe_rank
from kvferry.engines.vllm.messages import STOP_SAVES_METHOD, Order, Orders, Results, Setup, Welcome
from kvferry.engines.vllm.prefix_reuse import find_reason_against_reuse
from kvferry.engines.vllm.stats import ConnectorStats
from kvferry.engines.vllm.weights import AdapterWatch, WeightWatch
from kvferry.errors import UnsupportedModelError
from kvferry.settings import AGENT_SETTINGS, Settings
from kvferry.telemetry.notices import Notices
from kvferry.transfer.address import TcpAddress, UnixAddress, parse_address
from kvferry.transfer.agent import Agent

_WEIGHTS_CHANGED = "the weights may have changed since they were loaded"
_KV_TAG = "kv_cache"


class WorkerSide:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        _require_supported(vllm_config.parallel_config)
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._worker = modules.calling_worker()
        self._weights, self._adapters = WeightWatch(self._worker), AdapterWatch(self._worker)
        self._owned = contextlib.ExitStack()
        listen = _listen(settings, vllm_config.parallel_config, self._worker.rank)
        self._settings = settings
        options = settings.get_values(AGENT_SETTINGS) | {"listen": listen}
        self._agent = self._owned.enter_context(Agent(**options))
        # It is opened later than the cache, and must be closed after the cache's jobs have ended.
        self._store_client = self._owned.enter_context(contextlib.ExitStack())
        self._cache: RankCache | None = None
        self._orders: Orders | None = None
        self._unstarted: list[Order] = []
        self._loading: dict[int, str] = {}  # the request of each load
        self._results = Results([])
        self._is_unmapped = False
        self._welcome: Welcome | None = None
        self._notices = Notices(logging.getLogger(__name__))
        # One of vLLM's model runners clears reused blocks before it calls any hook.
        modules.call_before(self._worker, "execute_model", self._before_execution)
        setattr(self._worker, STOP_SAVES_METHOD, self._stop_saves)

    def allocator(self) -> SharedAllocation | None:
        tensors = self._kv_cache_config.kv_cache_tensors
        return SharedAllocation(tensors[0].size) if tensors and current_platform.is_cpu() else None

    def register(self, kv_caches: dict[str, Any]) -> None:
        config, ranks = self._vllm_config, self._vllm_config.parallel_config.tensor_parallel_size
        if any(not (tensor.is_cpu or tensor.is_cuda) for tensor in kv_caches.values()):
            raise UnsupportedModelError(
                "kvferry moves host and CUDA memory, and this engine's KV cache is in neither. "
                "Serve without the connector."
            )
        self._modules = modules.cached_modules(config, self._kv_cache_config)
        layers = modules.read_layers(config, self._worker, self._modules)
        rank = self._worker.rank % ranks
        described = describe_rank(self._kv_cache_config, kv_caches, layers, rank, ranks)
        self._parts = tuple(part for part, _ in described)
        self._pages = [pages for _, pages in described]
        self._register_pages()
        if any(pages.site for pages in self._pages):
            modules.call_before(self._worker, "sleep", lambda *_, **__: self._before_unmapping())
            modules.call_before(self._worker, "discard", self._before_unmapping)
            modules.call_before(self._worker, "wake_up", self._before_waking)

    def welcome(self) -> Welcome:
        """vLLM asks again at every waking."""
        self._welcome = self._welcome or self._introduce()
        return self._welcome

    def _introduce(self) -> Welcome:
        weights, config = b"", b""
        obstacle = find_reason_against_reuse(self._vllm_config)
        try:
            if not obstacle:
                modules.require_causal(self._modules)
                weights, config = identify(self._vllm_config, modules.models_of(self._worker))
        except UnidentifiedError as error:
            obstacle = str(error)
        scales = modules.read_kv_scales(self._modules)
        host = socket.gethostname()
        return Welcome(host, self._endpoint(), self._parts, weights, config, scales, obstacle)

    def begin_step(self, orders: Orders) -> None:
        """Comes before the step writes to any block."""
        if orders is self._orders:
            return
        self.start_rest()
        self._orders, self._unstarted = orders, orders.started
        if orders.setup and self._cache is None:
            self._cache = self._open(msgspec.msgpack.decode(orders.setup, type=Setup))
        if self._cache:
            for job_id in orders.cancelled:
                self._cache.cancel(job_id)

    def start_loads(self) -> None:
        self._start_jobs_of_type(Load)

    def start_rest(self) -> None:
        """Comes after the step has written its KV."""
        orders, self._unstarted = self._unstarted, []
        self._start(orders)

    def take_ended_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended here, and those among them that failed."""
        ended = self._cache.take_ended() if self._cache else []
        self._results.ended += ended
        loads = {self._loading.pop(job): failure for job, failure in ended if job in self._loading}
        return set(loads), {request for request, failure in loads.items() if failure}

    def take_results(self) -> Results | None:
        results, self._results = self._results, Results([])
        if self._weights.take_alarm():
            results.obstacle = _WEIGHTS_CHANGED
        return results if results.ended or results.obstacle else None

    def take_stats(self) -> ConnectorStats | None:
        copies = self._cache.take_copies() if self._cache else []
        if not copies and self._agent.stats.is_empty():
            return None
        # The scheduler counts these once a request, where an agent counts each part of each rank.
        once: dict[str, list[int]] = {"num_failed_recvs": [], "num_kv_expired_reqs": []}
        stats = ConnectorStats(self._agent.stats.clone_and_reset().data | once)
        stats.copies += copies
        return stats.take()

    def close(self) -> None:
        self._owned.close()

    def _endpoint(self) -> Endpoint:
        return Endpoint(self._agent.addresses, self._agent.boot)

    def _before_execution(self, scheduler_output: Any, *_: Any) -> None:
        metadata = scheduler_output.kv_connector_metadata
        for each in getattr(metadata, "metadata", [metadata]):  # a list, under MultiConnector
            if isinstance(each, Orders):
                self.begin_step(each)

    def _stop_saves(self) -> None:
        """Cancel every save that this rank has received, and return once none can commit."""
        self._start_jobs_of_type(Save)
        if self._cache:
            self._cache.drain(Save)

    def _start_jobs_of_type(self, job_type: type[Job]) -> None:
        orders = [order for order in self._unstarted if isinstance(order.job, job_type)]
        self._unstarted = [
            order for order in self._unstarted if not isinstance(order.job, job_type)
        ]
        self._start(orders)

    def _register_pages(self) -> None:
        self._regions = [self._agent.register(pages, lasting=True) for pages in self._pages]
        self._is_registered = True
        if self._cache:
            self._cache.use(self._regions)

    def _before_unmapping(self, tags: Sequence[str] = (_KV_TAG,)) -> None:
        """A copy that touched the cache of a sleeping engine would end its whole CUDA context."""
        if _KV_TAG in tags:
            self._is_unmapped, self._is_registered = True, False
            if self._cache:
                self._cache.drain()
            for region in self._regions:  # it wakes in other physical memory
                region.close()

    def _before_waking(self, tags: Sequence[str] | None = None) -> None:
        self._is_unmapped &= tags is not None and _KV_TAG not in tags

    def _open(self, setup: Setup) -> RankCache:
        self._setup = setup
        rank = setup.endpoints.index(self._endpoint())
        cache = RankCache(self._agent, self._regions, setup.shape, rank)
        self._owned.callback(cache.close)
        return cache

    def _connect_store(self, cache: RankCache) -> None:
        """Open the store's client if it is not open. After a failure, the next job tries again."""
        setup = self._setup
        if cache.shared or not setup.store:
            return
        try:
            store = open_store(msgspec.structs.replace(self._settings, store=setup.store))
        except (OSError, RuntimeError) as error:  # as for a lack of descriptors or threads
            self._notices.warn(f"Going on without the store. {error}")
            return
        self._store_client.enter_context(store)
        cache.shared = SharedPrefixes(store, TilingList(store, setup.model, setup.shape))

    def _prepare_jobs(self) -> Callable[[], bool]:
        """Whether the jobs of this step may run."""
        if self._is_unmapped:
            return _never
        try:
            if not self._is_registered:
                self._register_pages()
            return self._weights.check()
        except Exception as error:  # noqa: BLE001 - a GPU may be out of memory
            self._notices.crash("Preparing a step's jobs", error)
            return _never

    def _start(self, orders: list[Order]) -> None:
        if not orders or not self._cache:
            return
        self._connect_store(self._cache)
        may_run = self._prepare_jobs()
        for job, request_id, adapter in orders:
            is_allowed = self._adapters.may_share
            if isinstance(job, Load):
                self._loading[job.id], is_allowed = request_id, self._adapters.may_load
            self._cache.start(job, _never if adapter and not is_allowed(adapter) else may_run)


def _never() -> bool:
    return False


def _require_supported(parallel: Any) -> None:
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UnsupportedModelError(
            "kvferry does not support context parallelism. Set both of its sizes to 1."
        )
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedModelError(
            "kvferry needs one scheduler for all ranks, and external_launcher runs one in each. "
            "Use the mp or ray executor."
        )


def _listen(settings: Settings, parallel: Any, rank: int) -> list[str]:
    """With a token, other hosts may pull. Each rank gets its own port or path."""
    if not settings.listen:
        return [str(TcpAddress(get_ip(), 0))] if settings.token else []
    offset = parallel.data_parallel_index * parallel.world_size + rank
    listen = []
    for address in map(parse_address, settings.listen):
        if isinstance(address, UnixAddress):
            listen.append(f"{address}.{offset}" if offset else str(address))
        else:
            listen.append(str(address._replace(port=address.port and address.port + offset)))
    return listen

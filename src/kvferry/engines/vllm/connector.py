"""vLLM's hooks. Each is passed to the side, scheduler or worker, that this process runs."""

import logging
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvferry.cluster.validation import validate_engine_settings
from kvferry.engines.vllm.siblings import find_handoff_sibling, separate_handshakes
from kvferry.engines.vllm.stats import ConnectorMetrics, ConnectorStats
from kvferry.engines.vllm_plugin import prepare_transfer_config
from kvferry.settings import AGENT_SETTINGS, Settings, load_settings

if TYPE_CHECKING:
    from kvferry.engines.vllm.messages import Orders, Results, Welcome

_SOURCES = {"memory": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "peer": CacheHitSource.P2P}
_SOURCES["bucket"] = CacheHitSource.EXTERNAL_UNSPECIFIED


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        # Imported late: vLLM loads this module in processes that have no use for the kernels.
        from kvferry.engines.vllm.modules import list_callers
        from kvferry.engines.vllm.scheduler import SchedulerSide
        from kvferry.engines.vllm.worker import WorkerSide

        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        settings = _load_engine_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        # Under a MultiConnector, vLLM reads the policy and the role of the outermost connector.
        parents = list_callers(MultiConnector)
        outermost_config = (parents[-1] if parents else self)._kv_transfer_config
        prepare_transfer_config(outermost_config)
        if not outermost_config.is_kv_consumer:
            outermost_config.kv_role = "kv_both"  # vLLM 0.32's form of `has_unordered_loads`
        for parent in parents:
            separate_handshakes(parent)
        self._side: SchedulerSide | WorkerSide
        if role == KVConnectorRole.SCHEDULER:
            handoff_sibling = find_handoff_sibling(outermost_config)
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config, settings, handoff_sibling)
            self._side = self._scheduler
        else:
            self._side = self._worker = WorkerSide(vllm_config, kv_cache_config, settings)

    @property
    def has_unordered_loads(self) -> bool:
        """Every role loads from the store, so vLLM must finish a block's writes before reuse."""
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        """Every role can hand off, so vLLM must recompute a prefill that it preempts."""
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Only a preference: a head's tokens then lie together, as they do in the store."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """No other hook sees the settings before the weights load, which can take minutes."""
        _load_engine_settings(extra_config)
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """So vLLM does without its extensible cache, which CUDA's IPC handles cannot share."""
        from vllm.config.kv_transfer import KVCacheAccess  # only where this hook exists

        return KVCacheAccess.LEGACY_IPC | KVCacheAccess.REGISTERS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data)

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> ConnectorMetrics:
        return ConnectorMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return self._side.take_stats()

    def shutdown(self) -> None:
        self._side.close()

    # The worker's hooks.

    def get_mem_pool_context(self) -> AbstractContextManager[Any] | None:
        return self._worker.allocator()

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> "Welcome":
        return self._worker.welcome()

    def handle_preemptions(self, kv_connector_metadata: "Orders") -> None:
        self._worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has arrived."""

    def save_kv_layer(self, layer_name: str, *args: Any, **kwargs: Any) -> None:
        """All layers are saved together, after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_rest()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended, failed = self._worker.take_ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def build_connector_worker_meta(self) -> "Results | None":
        return self._worker.take_results()

    # The scheduler's hooks.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: "dict[tuple[int, int], Welcome]"
    ) -> None:
        self._scheduler.open([welcome for _, welcome in sorted(metadata.items())])

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        if self._scheduler.is_handed_off(request):
            return self._kv_cache_config.transfer_group_ids
        return self._kv_cache_config.prefix_cacheable_group_ids

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        tokens = self._scheduler.sources(request, num_external_tokens)
        return {_SOURCES[source]: count for source, count in tokens.items()}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> "Orders":
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output.kv_connector_worker_meta)

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        """The request's own hold on its blocks always ends. A job that needs them has its own."""
        return False, self._scheduler.finish(request)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def take_events(self) -> list[Any]:
        """vLLM calls it after each step whose output it has accepted, and no other hook is."""
        self._scheduler.accept_step()
        return self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks_next_step()

    def reset_cache(self) -> bool:
        return self._scheduler.reset()


def _load_engine_settings(extra_config: dict[str, Any]) -> Settings:
    """Raise SettingsError for a key that is unknown, or that this engine could not apply."""
    settings = load_settings(extra_config)
    validate_engine_settings(settings, "the vLLM connector", AGENT_SETTINGS)
    return settings


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvferry"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.setLevel(ours.level or theirs.level)
        for handler in theirs.handlers:
            ours.addHandler(handler)

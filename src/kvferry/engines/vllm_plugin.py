"""The plugin that every vLLM process loads. It makes vLLM ready for `KVFerryConnector`.

It lies outside the connector's package, whose import is too slow for processes that do not use it.
An engine whose configuration does not name the connector behaves as it does without the plugin.
"""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvferry.engines import omni
from kvferry.errors import SettingsError
from kvferry.settings import SECRETS

CONNECTOR_NAME = "KVFerryConnector"
MULTI_CONNECTOR_NAME = "MultiConnector"

logger = logging.getLogger(__name__)


def register() -> None:
    """Register the connectors for vLLM and vLLM-Omni. It is idempotent."""
    omni.register_in_stage()
    _adapt_vllm()


@functools.cache
def _adapt_vllm() -> None:
    with warn_on_error(f"This vLLM cannot find {CONNECTOR_NAME} by name"):
        _register_connector()
    with warn_on_error(f"This vLLM cannot be configured for {CONNECTOR_NAME}"):
        _wrap_engine_configuration()
    with warn_on_error("This vLLM may log the secrets in kv_connector_extra_config"):
        _wrap_transfer_config_repr()
    with warn_on_error("This vLLM does not pass KVFERRY_* variables to Ray actors"):
        _forward_variables_to_ray()


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Log an exception of the block with its `consequence`, and do not raise it."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a plugin must not stop an engine that it does not fit
        logger.warning("%s: %r", consequence, error)


def list_connector_names(transfer_config: Any) -> list[str]:
    """Return the name of each connector, with every MultiConnector replaced by its children."""
    return [fields.get("kv_connector", "") for fields in _iterate_connectors(vars(transfer_config))]


def prepare_transfer_config(transfer_config: Any) -> None:
    """Make vLLM recompute a failed load under its outermost `KVTransferConfig`.

    Raises:
        SettingsError: The configuration names the connector more than once.
    """
    connector_count = list_connector_names(transfer_config).count(CONNECTOR_NAME)
    if connector_count > 1:
        raise SettingsError(
            f"kv_transfer_config names {CONNECTOR_NAME} {connector_count} times, and one engine "
            "can have only one. Remove the others. For a local store in front of a cluster, "
            "use the setting first_tier."
        )
    transfer_config.kv_load_failure_policy = "recompute"


def _iterate_connectors(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if fields.get("kv_connector") == MULTI_CONNECTOR_NAME:
        for child in fields.get("kv_connector_extra_config", {}).get("connectors", []):
            yield from _iterate_connectors(child)
    else:
        yield fields


def _register_connector() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvferry.engines.vllm", CONNECTOR_NAME)


def _wrap_engine_configuration() -> None:
    """Hook into `VllmConfig.__post_init__`, at the step that loosens the multimodal checks.

    It runs in the front end, before any engine process starts or any weight is loaded.
    """
    from vllm.config import VllmConfig

    resolve_embedding_inputs = VllmConfig._resolve_mm_embedding_inputs

    @functools.wraps(resolve_embedding_inputs)
    def configure_engine(vllm_config: Any) -> None:
        transfer_config = vllm_config.kv_transfer_config
        if transfer_config is None or CONNECTOR_NAME not in list_connector_names(transfer_config):
            resolve_embedding_inputs(vllm_config)
            return
        prepare_transfer_config(transfer_config)
        # The scheduler learns of NaN logits only with this, and must not save their KV.
        os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
        _keep_chat_template()
        _keep_embedding_checks(vllm_config, resolve_embedding_inputs)

    VllmConfig._resolve_mm_embedding_inputs = configure_engine


def _keep_chat_template() -> None:
    """Stop the connector from enabling `kv_transfer_params["prompt_token_ids"]` for clients."""
    from vllm.renderers import online_renderer

    # vLLM 0.32 has no such list: it accepts those ids with or without a connector.
    if hasattr(online_renderer, "_OFFLOAD_ONLY_CONNECTORS"):
        online_renderer._OFFLOAD_ONLY_CONNECTORS |= {CONNECTOR_NAME}


def _keep_embedding_checks(vllm_config: Any, resolve_inputs: Callable[[Any], None]) -> None:
    """Resolve `enable_mm_embeds` as vLLM would with the other connectors alone.

    vLLM turns it on for every KV consumer. If the operator has turned it on, vLLM's rule applies.
    """
    multimodal_config = getattr(vllm_config.model_config, "multimodal_config", None)
    if multimodal_config is None or multimodal_config.enable_mm_embeds:
        resolve_inputs(vllm_config)
        return
    siblings = [
        fields
        for fields in _iterate_connectors(vars(vllm_config.kv_transfer_config))
        if fields.get("kv_connector") != CONNECTOR_NAME
    ]
    reduced_config = copy.copy(
        vllm_config
    )  # shallow, so the result lands in the shared model_config
    reduced_config.kv_transfer_config = None
    if siblings:
        reduced_config.kv_transfer_config = copy.copy(vllm_config.kv_transfer_config)
        reduced_config.kv_transfer_config.kv_connector_extra_config = {"connectors": siblings}
    resolve_inputs(reduced_config)


def _wrap_transfer_config_repr() -> None:
    """Hide the connector's secrets from the arguments that vLLM logs when it starts."""
    from vllm.config import KVTransferConfig

    format_config = KVTransferConfig.__repr__

    @functools.wraps(format_config)
    def format_without_secrets(transfer_config: Any) -> str:
        redacted_config = copy.copy(transfer_config)
        vars(redacted_config).update(_redact_secrets(vars(transfer_config)))
        return str(format_config(redacted_config))

    KVTransferConfig.__repr__ = format_without_secrets


def _redact_secrets(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of one connector's configuration, with the secrets in it replaced."""
    settings = dict(fields.get("kv_connector_extra_config", {}))
    if fields.get("kv_connector") == CONNECTOR_NAME:
        settings |= {name: "<hidden>" for name in SECRETS if name in settings}
    elif fields.get("kv_connector") == MULTI_CONNECTOR_NAME and "connectors" in settings:
        settings["connectors"] = [_redact_secrets(child) for child in settings["connectors"]]
    else:
        return dict(fields)
    return {**fields, "kv_connector_extra_config": settings}


def _forward_variables_to_ray() -> None:
    from vllm.ray import ray_env

    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("KVFERRY_")
    # It names one host, so an engine on another host must not inherit it.
    ray_env.RAY_NON_CARRY_OVER_ENV_VARS.add("KVFERRY_ADVERTISE_HOST")

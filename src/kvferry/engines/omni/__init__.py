"""A stage connector for vLLM-Omni. docs/vllm-omni.md is its manual."""

import logging
import sys
from typing import Any

NAME = "KVFerryConnector"


def register() -> None:
    """The entry point. Every process of a pipeline calls it, so it loads no kernels."""
    from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory

    if NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(NAME, _create)


def register_in_stage() -> None:
    """A stage's core whose workers are other processes loads only vLLM's own plugins."""
    try:
        if "vllm_omni" in sys.modules:
            register()
    except Exception as error:  # noqa: BLE001 - it would stop a vLLM that has no use for this
        logging.getLogger(__name__).warning("This vLLM-Omni cannot use %s: %r", NAME, error)


def _create(config: dict[str, Any]) -> Any:
    from kvferry.engines.omni.connector import KVFerryConnector

    return KVFerryConnector(config)

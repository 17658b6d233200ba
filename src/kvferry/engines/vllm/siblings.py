"""Sharing an engine with other connectors, under vLLM's `MultiConnector`."""

import functools
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from kvferry.engines.vllm_plugin import CONNECTOR_NAME, list_connector_names

# These never answer `do_remote_decode`. Any other connector may, and vLLM's engine core exits if
# two connectors put the same key into a reply's `kv_transfer_params`.
STORE_ONLY_CONNECTORS = frozenset(
    {
        "FlexKVConnectorV1",
        "HF3FSKVConnector",
        "HiSparseConnector",
        "LMCacheConnectorV1",
        "LMCacheMPConnector",
        "MooncakeStoreConnector",
        "OffloadingConnector",
        "SimpleCPUOffloadConnector",
        "UMBPStoreConnector",
    }
)


def find_handoff_sibling(transfer_config: Any) -> str | None:
    """Return the name of another connector that may hand off prompts, if the engine has one."""
    ignored_names = STORE_ONLY_CONNECTORS | {CONNECTOR_NAME}
    names = list_connector_names(transfer_config)
    return next((name for name in names if name not in ignored_names), None)


@dataclass
class _ChildHandshakes(KVConnectorHandshakeMetadata):
    """One rank's handshake metadata for each child of a `MultiConnector`."""

    by_child: list[Any]


def separate_handshakes(parent: Any) -> None:
    """Make the `MultiConnector` `parent` give each child only its own handshake metadata.

    vLLM 0.36 does so itself. vLLM 0.32 gives the first child's metadata to all of them.
    """
    if not hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata"):
        parent.get_handshake_metadata = functools.partial(_collect_handshakes, parent)
        parent.set_xfer_handshake_metadata_pp_aware = functools.partial(_route_handshakes, parent)


def _collect_handshakes(parent: Any) -> _ChildHandshakes:
    return _ChildHandshakes([child.get_handshake_metadata() for child in parent._connectors])


def _route_handshakes(parent: Any, by_rank: dict[tuple[int, int], _ChildHandshakes]) -> None:
    for child_index, child in enumerate(parent._connectors):
        child_metadata = {
            rank: handshakes.by_child[child_index]
            for rank, handshakes in by_rank.items()
            if handshakes.by_child[child_index] is not None
        }
        child.set_xfer_handshake_metadata_pp_aware(child_metadata)

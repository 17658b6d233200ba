"""kvferry moves the KV cache of LLM prompts between engines, and keeps it for reuse."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvferry import errors
from kvferry.errors import KVFerryError

if TYPE_CHECKING:
    from kvferry.cluster.connect import connect
    from kvferry.memory.pages import paged_kv
    from kvferry.store.client import Store
    from kvferry.transfer.agent import Agent
    from kvferry.transfer.handles import Offer, Transfer
    from kvferry.transfer.leases import Outcome
    from kvferry.transfer.region import Region

__all__ = [
    "Agent",
    "KVFerryError",
    "Offer",
    "Outcome",
    "Region",
    "Store",
    "Transfer",
    "connect",
    "errors",
    "paged_kv",
]

# Loaded on first use, because the kernels behind them import Numba.
_HOMES = {
    "Agent": "transfer.agent",
    "Offer": "transfer.handles",
    "Outcome": "transfer.leases",
    "Region": "transfer.region",
    "Store": "store.client",
    "Transfer": "transfer.handles",
    "connect": "cluster.connect",
    "paged_kv": "memory.pages",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'kvferry' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"kvferry.{_HOMES[name]}"), name)
    return value

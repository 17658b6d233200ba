"""A HiCache storage backend for SGLang. docs/sglang.md is its manual."""

from kvferry.engines.sglang.backend import KVFerryStorage

__all__ = ["KVFerryStorage"]

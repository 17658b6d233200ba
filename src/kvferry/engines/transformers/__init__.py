"""Prefix reuse and prefill-to-decode hand-off for Hugging Face transformers."""

from kvferry.engines.transformers.prefix_cache import PrefixCache

__all__ = ["PrefixCache"]

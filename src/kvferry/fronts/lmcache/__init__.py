"""LMCache's formats: its records, its lm:// protocol and its folders."""

from kvferry.fronts.lmcache.codec import MemoryFormat, RemoteMetadata, pad_shape, strip_shape

__all__ = ["MemoryFormat", "RemoteMetadata", "pad_shape", "strip_shape"]

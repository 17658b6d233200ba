"""LMCache's own clients, made as its engine makes them."""

import asyncio
from contextlib import contextmanager

import numpy as np
import torch
from lmcache.utils import CacheEngineKey
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.memory_management import MemoryFormat
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.storage_backend.connector import CreateConnector
from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend

TOKENS = 256
DTYPE = torch.bfloat16


def key_of(number, model="org/model"):
    return CacheEngineKey(model, 1, 0, number, DTYPE)


def bytes_of(chunk):
    return np.frombuffer(chunk.byte_array, np.uint8)


class Engine:
    """The memory and the event loop that an engine's connectors share. A chunk has one layer."""

    def __init__(self, chunk_bytes, memory_gib, **extra_config):
        hidden = chunk_bytes // (2 * TOKENS * DTYPE.itemsize)
        self.shape = torch.Size([2, 1, TOKENS, hidden])
        self.metadata = LMCacheMetadata("org/model", 1, 1, 0, 0, DTYPE, (1, 2, TOKENS, 1, hidden))
        self.config = LMCacheEngineConfig.from_defaults(
            max_local_cpu_size=memory_gib, extra_config=extra_config
        )
        self.backend = LocalCPUBackend(self.config, self.metadata)
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self._chunks = []

    def chunk(self, seed, shape=None, dtype=DTYPE, fmt=MemoryFormat.KV_2LTD):
        chunk = self.backend.allocate(shape or self.shape, dtype, fmt)
        self._chunks.append(chunk)
        data = bytes_of(chunk)
        data[:] = np.frombuffer(np.random.default_rng(seed).bytes(len(data)), np.uint8)
        return chunk

    @contextmanager
    def connected(self, url):
        wrapper = CreateConnector(url, self.loop, self.backend, self.config, self.metadata)
        connector = wrapper.getWrappedConnector()  # the wrapper would free each chunk that is put
        try:
            yield connector
        finally:
            if executor := getattr(connector, "pq_executor", None):
                executor.shutdown = executor.shutdown_async  # the other blocks the loop for ever
                executor.max_workers = 0  # and this one would wait for the workers that it cancels
            self.run(connector.close())

    def close(self):
        for chunk in self._chunks:
            chunk.ref_count_down()
        self.backend.close()
        self.loop.close()

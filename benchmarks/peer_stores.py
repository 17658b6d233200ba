"""Mooncake Store and LMCache's multiprocess server, each in its same-host mode."""

import ctypes
import os
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.processes import HOST, free_port, running
from kvferry.bench.harness import StoreClient, batches, private_memory
from kvferry.memory.parallel import usable_threads

WAIT_S = 30


class MooncakeStore(StoreClient):
    """The thin client, whose buffer is shared with the process that holds the entries."""

    def start(self, nbytes):
        import mooncake
        from mooncake.store import MooncakeDistributedStore

        programs = Path(mooncake.__file__).parent
        master_port, holder_port = free_port(), free_port()
        master = [
            programs / "mooncake_master",
            f"--rpc_address={HOST}",
            f"--rpc_port={master_port}",
        ]
        master += [f"--metrics_host={HOST}", f"--metrics_port={free_port()}"]
        holder = [programs / "mooncake_client", f"--host={HOST}", f"--port={holder_port}"]
        holder += ["--protocol=tcp", "--metadata_server=P2PHANDSHAKE", "--global_segment_size=1GB"]
        holder += [f"--master_server_address={HOST}:{master_port}"]
        self.cleanup = ExitStack()
        self.cleanup.enter_context(running(master, master_port))
        self.cleanup.enter_context(running(holder, holder_port))
        self.store = MooncakeDistributedStore()
        self.cleanup.callback(self.store.close)
        memory = self.attach(nbytes, f"{HOST}:{master_port}", f"{HOST}:{holder_port}")
        self.store.register_buffer(memory.ctypes.data, nbytes)
        return memory

    def attach(self, nbytes, master, holder):
        self.store.setup_dummy(nbytes, 16 << 20, holder)
        address = self.store.alloc_from_mem_pool(nbytes)
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def prepare(self, entry_bytes, keys):
        def action(method, memory):
            addresses = (memory.ctypes.data + entry_bytes * np.arange(len(keys))).tolist()
            sizes = [entry_bytes] * len(keys)
            calls = [(keys[part], addresses[part], sizes[part]) for part in batches(len(keys))]
            return lambda: [method(*call) for call in calls]

        return (
            action(self.store.batch_put_from, self.source),
            action(self.store.batch_get_into, self.target),
        )

    def count_present(self, keys):
        return sum(self.store.batch_is_exist(keys))

    def clear(self):
        self.store.remove_all(True)

    def close(self):
        self.cleanup.close()


class LMCacheStore(StoreClient):
    """Engine-driven mode: the client copies to and from the server's shared pool with torch.

    Its keys are made from tokens, so the harness's keys only say how many entries there are.
    """

    CHUNK_TOKENS = 16

    def start(self, nbytes):
        import torch
        import zmq
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        torch.set_num_threads(usable_threads())
        port = free_port()
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", HOST]
        command += [
            "--port",
            port,
            "--l1-size-gb",
            1,
            "--no-l1-use-lazy",
            "--eviction-policy",
            "LRU",
        ]
        command += ["--chunk-size", self.CHUNK_TOKENS, "--supported-transfer-mode", "engine_driven"]
        command += ["--shm-name", f"bench{os.getpid()}", "--disable-observability"]
        self.cleanup = ExitStack()
        self.cleanup.enter_context(running(command, port))
        self.client = RequestClientFactory.create(f"tcp://{HOST}:{port}", context=zmq.Context())
        self.locked = []
        return private_memory(nbytes)

    def prepare(self, entry_bytes, keys):
        import torch

        shape = torch.Size([2, 1, self.CHUNK_TOKENS, entry_bytes // (4 * self.CHUNK_TOKENS)])
        instance, self.model = entry_bytes, f"entries-of-{entry_bytes}"
        self.tokens = np.arange(len(keys) * self.CHUNK_TOKENS).astype(">u4")
        context = self.register(instance, shape)
        sources, targets = (
            torch.from_numpy(memory).view(torch.float16).view(-1, *shape).unbind()
            for memory in (self.source, self.target)
        )

        def put():
            request = self.request(len(keys))
            slots, chunks = context.prepare_store(request, instance)
            for slot, chunk in zip(slots, chunks, strict=True):
                slot.copy_(sources[chunk])
            context.commit_store(request, instance, slots)
            self.client.end_session(request.request_id)

        def get():
            request = self.request(len(keys))
            self.look_up(request)
            for target, slot in zip(
                targets, context.prepare_retrieve(request, instance, len(keys)), strict=True
            ):
                target.copy_(slot)
            context.commit_retrieve(request, instance)
            self.client.end_session(request.request_id)

        return put, get

    def register(self, instance, shape):
        import torch
        from lmcache.v1.distributed.api import MemoryLayoutDesc
        from lmcache.v1.multiprocess.custom_types import RegisterEngineDrivenContextPayload
        from lmcache.v1.multiprocess.transfer_context import base

        payload = RegisterEngineDrivenContextPayload(
            instance, self.model, 1, self.CHUNK_TOKENS, 1, shape[-1], "float16", False
        )
        pool = self.client.register_kv_cache_engine_driven_context(payload).result(WAIT_S)
        layout = MemoryLayoutDesc([shape], [torch.float16])
        metadata = base.EngineDrivenContextMetadata(layout, self.CHUNK_TOKENS, False)
        return base.create_engine_driven_context(
            metadata, self.client, WAIT_S, pool.shm_name, pool.pool_size
        )

    def request(self, chunks):
        from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey

        tokens = self.tokens[: chunks * self.CHUNK_TOKENS]
        name, packed = uuid.uuid4().hex, tokens.tobytes()
        return IPCCacheServerKey(self.model, 1, 0, packed, 0, len(tokens), name, num_kv_readers=1)

    def look_up(self, request):
        self.client.lookup(request.no_worker_id_version(), 1).result(WAIT_S)
        return self.client.wait_prefetch_status(request.request_id, float(WAIT_S)).result(WAIT_S)

    def count_present(self, keys):
        self.locked.append(self.request(len(keys)))
        return self.look_up(self.locked[-1])

    def after_lookup(self):
        for request in self.locked:
            self.client.free_lookup_locks(request.no_worker_id_version(), 1).result(WAIT_S)
            self.client.end_session(request.request_id).result(WAIT_S)
        self.locked.clear()

    def clear(self):
        self.client.clear(True).result(WAIT_S)

    def close(self):
        self.cleanup.close()

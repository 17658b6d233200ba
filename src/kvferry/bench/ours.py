"""kvferry as a contestant, through its public interface only."""

import importlib.util
import os
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np

import kvferry
from kvferry.bench.harness import (
    Action,
    StoreClient,
    TransferEnd,
    batches,
    private_memory,
    spin_forever,
)
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker
from kvferry.native.jit import Bytes


class AgentEnd(TransferEnd):
    """Options: `settings` for both agents, `allocate`, and `spin`, a side with a busy thread."""

    def __init__(self, side: int, total_bytes: int, options: dict[str, Any]) -> None:
        self.agent = kvferry.Agent(**options.get("settings", {}))
        super().__init__(side, total_bytes, options)
        if options.get("spin") == side:
            spin_forever()

    def new_memory(self, nbytes: int) -> Bytes:
        allocates = self.options.get("allocate")
        return self.agent.allocate(nbytes, np.uint8) if allocates else private_memory(nbytes)

    def connect(self, far: Worker) -> None:
        """Agents connect on first use."""

    def registered_rows(self, block_bytes: int) -> Any:
        return self.rows(block_bytes)

    def register(self, block_bytes: int) -> None:
        self.region = self.agent.register(self.registered_rows(block_bytes), lasting=True)
        self.blocks = self.slots(block_bytes)

    def offer(self) -> str:
        return self.agent.offer(self.region, self.blocks).ticket

    def prepare(self, far: Worker, block_bytes: int) -> Action:
        far.register(block_bytes)
        self.register(block_bytes)

        def move() -> None:
            transfer = self.agent.pull(far.offer(), self.region, self.blocks).wait()
            if transfer.link != self.options["link"]:
                raise kvferry.errors.LinkError(transfer.link_reason)

        return move


class GpuEnd(AgentEnd):
    """Its blocks are on a GPU, and `memory` is only for filling and checking them."""

    def __init__(self, side: int, total_bytes: int, options: dict[str, Any]) -> None:
        torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        if not (torch and torch.cuda.is_available()):
            raise kvferry.errors.LinkError("torch finds no GPU" if torch else "torch is missing")
        super().__init__(side, total_bytes, options)
        self._host = torch.from_numpy(self.memory)
        self._device = self._host.cuda()

    def registered_rows(self, block_bytes: int) -> Any:
        return self._device[: self.rows(block_bytes).size].view(-1, block_bytes)

    def wipe(self) -> None:
        self._device.zero_().sum().item()  # which waits for it

    def fill(self, block_bytes: int) -> None:
        super().fill(block_bytes)
        self._device.copy_(self._host)

    def holds_payload(self, block_bytes: int) -> bool:
        self._host.copy_(self._device)
        return super().holds_payload(block_bytes)


class FerryStore(StoreClient):
    """Options: `listen`, if not a Unix socket; `spin`, for a busy thread in the client; and `full`,
    for a store in which every put evicts.
    """

    def start(self, nbytes: int) -> Bytes:
        self._cleanup = ExitStack()
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        listen = self.options.get("listen", f"unix://{folder}/store.sock")
        server = self._cleanup.enter_context(serve("--listen", listen, "--memory", str(nbytes)))
        self.store = self._cleanup.enter_context(kvferry.connect(server.addresses[0]))
        if "spin" in self.options:
            spin_forever()
        return private_memory(nbytes)

    def prepare(self, entry_bytes: int, keys: list[str]) -> tuple[Action, Action]:
        source, target = (
            memory[: len(keys) * entry_bytes].reshape(-1, entry_bytes)
            for memory in (self.source, self.target)
        )
        parts = batches(len(keys))
        return (
            lambda: [self.store.put(keys[part], source[part]) for part in parts],
            lambda: [self.store.get(keys[part], into=target[part]) for part in parts],
        )

    def count_present(self, keys: list[str]) -> int:
        return sum(self.store.contains(keys))

    def clear(self) -> int:
        if "full" not in self.options:
            return self.store.clear()
        # In a new namespace the keys are new, and the old ones have to be evicted for them.
        fresh = kvferry.connect(self.store.address, namespace=os.urandom(8).hex())
        self.store = self._cleanup.enter_context(fresh)
        self.store.put(["maps the arena"], [b"."])
        return 0

    def close(self) -> None:
        self._cleanup.close()

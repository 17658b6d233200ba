"""The cases of `kvferry bench`. Each runs in new processes, so that none disturbs the next."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from kvferry.bench.harness import (
    BLOCK_SIZES,
    ENTRY_SIZES,
    Result,
    StoreClient,
    TransferEnd,
    time_store,
    time_transfers,
)
from kvferry.bench.ours import AgentEnd, FerryStore, GpuEnd
from kvferry.bench.worker import Worker, factory_name, load
from kvferry.errors import LinkError
from kvferry.transfer.links.nixl import link as nixl

_LOOPBACK = "tcp://127.0.0.1:0"
_ENCRYPTED = {"links": "tcp", "listen": _LOOPBACK, "tls": True, "token": os.urandom(16).hex()}


class NixlEnd(AgentEnd):
    """A pull would say only that its peer lacks the link, and not why."""

    def connect(self, far: Worker) -> None:
        if obstacle := nixl.obstacle(self.agent.settings):
            raise LinkError(obstacle)


class Case(NamedTuple):
    kind: type[TransferEnd] | type[StoreClient]
    options: dict[str, Any]
    env: dict[str, str] | None = None


CASES = {
    "shm": Case(AgentEnd, {"link": "shm", "allocate": True}),
    "cuda-ipc": Case(GpuEnd, {"link": "cuda-ipc"}),
    "cma": Case(AgentEnd, {"link": "cma"}),
    "no-cma": Case(AgentEnd, {"link": "tcp", "settings": {"links": "shm,tcp"}}),
    "tcp": Case(AgentEnd, {"link": "tcp", "settings": {"links": "tcp", "listen": _LOOPBACK}}),
    "tls": Case(AgentEnd, {"link": "tcp", "settings": _ENCRYPTED}),
    "nixl": Case(NixlEnd, {"link": "nixl", "settings": {"links": "nixl"}}),
    "store": Case(FerryStore, {}),
    "store-tcp": Case(FerryStore, {"listen": _LOOPBACK}),
}


def default_sizes(case: Case) -> Sequence[int]:
    return ENTRY_SIZES if issubclass(case.kind, StoreClient) else BLOCK_SIZES


class Runner:
    def run(self, kind_name: str, *arguments: Any) -> list[Result]:
        kind = load(kind_name)
        timer = time_store if issubclass(kind, StoreClient) else time_transfers
        return list(timer(kind, *arguments))


def run_case(case: Case, sizes: Sequence[int], total_bytes: int, repeats: int) -> list[Result]:
    with Worker(factory_name(Runner), env=case.env) as runner:
        rows = runner.run(factory_name(case.kind), case.options, sizes, total_bytes, repeats)
    return msgspec.convert(rows, list[Result])

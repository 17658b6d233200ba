"""NIXL's agents, called ports here. Peers read each piece of memory from a port of its own.

NIXL cannot make a peer forget one registration, and UCX keeps its side of a closed connection. So
a lending port never changes, and ends with its memory.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from kvferry.native.jit import Ints
from kvferry.transfer.links.nixl.ucx import UcxConfig, enforce_config

_IDLE_WAKE_US = 1_000_000  # NIXL's default of 0 keeps a core busy

_inherited: list[object] = []


class NixlError(Exception):
    """Of this process's own NIXL. A peer's arrives as a LinkError."""


@functools.cache
def library() -> Any:
    # NIXL's wheel brings a libnl, and the host's RDMA drivers load another. If that one comes
    # second it binds to the first, and the process crashes as it exits.
    with suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200", os.RTLD_NOW | os.RTLD_LOCAL)
    import nixl

    return nixl


def listed(make: Any, addresses: Ints, lengths: Ints, gpu: int | None) -> Any:
    table = np.empty((len(addresses), 3), np.uint64)
    table[:, 0], table[:, 1], table[:, 2] = addresses, lengths, gpu or 0
    return make(library().DRAM_SEG if gpu is None else library().VRAM_SEG, table)


class Port:
    """Thread-safe. No variable may hold `_agent`, or it could outlive its destruction."""

    def __init__(self, ucx_config: UcxConfig) -> None:
        self._ucx_config = ucx_config
        self._lock = threading.RLock()
        self._agent: Any = None
        self._pid = os.getpid()
        self.name = ""
        with self._calling("start"):
            pass

    @contextmanager
    def _calling(self, doing: str) -> Iterator[None]:
        with self._lock:
            try:
                if self._agent is None:
                    self._start()
                yield
            except NixlError:
                raise
            except Exception as error:  # noqa: BLE001 - its errors share no base class
                raise NixlError(f"NIXL cannot {doing}: {error}") from None

    def _start(self) -> None:
        config = library().nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAKE_US
        config.syncMode = library().NIXL_THREAD_SYNC_RW
        self.name = f"kvferry-{os.urandom(16).hex()}"
        started = library().nixlAgent(self.name, config)
        with enforce_config(self._ucx_config) as engine_config:
            started.createBackend("UCX", {"engine_config": engine_config})
        self._agent = started

    def _register(self, ranges: Ints, gpu: int | None) -> Any:
        with self._calling("register the memory"):
            registration = listed(library().nixlRegDList, ranges[:, 0], np.diff(ranges)[:, 0], gpu)
            self._agent.registerMem(registration, [])
            return registration

    def is_inherited(self) -> bool:
        """After a fork it has to stay as it is: its destructor would wait for a missing thread."""
        if is_child := os.getpid() != self._pid:
            _inherited.append(self)
        return is_child


class LendingPort(Port):
    def __init__(self, ucx_config: UcxConfig, ranges: Ints, gpu: int | None) -> None:
        super().__init__(ucx_config)
        with self._calling("describe the memory"):
            self._register(ranges, gpu)
            self.metadata: bytes = self._agent.getLocalMD()

    def close(self, _memory: object) -> None:
        """The memory has to outlive its registration."""
        if not self.is_inherited():
            self._agent = None

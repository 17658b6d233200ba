"""The connectors that are timed inside vLLM: how each is started, and how it reports its work."""

import json
import re
import sys
import time
from pathlib import Path

from benchmarks.processes import HOST, free_port, running
from benchmarks.vllm_servers import Engine, kvferry_config
from kvferry.bench.serving import serve
from kvferry.settings import Settings
from kvferry.store import admin

# Only the peers' processes see these packages, so they cannot change anyone else's time.
PEERS = {"PYTHONPATH": str(Path(__file__).resolve().parents[1] / ".venv-vllm-peers")}
SAVE_TIMEOUT_S = 5
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stream": {"class": "logging.StreamHandler"}},
    "loggers": {
        name: {"level": level, "handlers": ["stream"], "propagate": False}
        for name, level in {"vllm": "INFO", "kvferry.cache.rank": "DEBUG"}.items()
    },
}


class Plain:
    """vLLM with no connector. Whatever a subclass starts ends with `stack`."""

    hit_source = "local_cache_hit"
    daemons = ()
    spins = False  # Whether its servers keep a core busy while they have nothing to do.

    def __init__(self, stack, folder, store_bytes):
        pass

    def engine(self):
        return Engine()

    def wait_for_saves(self, total_bytes):
        """Returns the bytes that the store holds, if it tells."""


class KVFerry(Plain):
    hit_source = "external_kv_transfer"

    def __init__(self, stack, folder, store_bytes):
        address = f"unix://{folder}/store.sock"
        store = stack.enter_context(serve("--listen", address, "--memory", str(store_bytes)))
        self.daemons, self.address = [store.process], address
        self.logging = Path(folder, "logging.json")
        self.logging.write_text(json.dumps(LOGGING))

    def engine(self):
        environment = {"VLLM_LOGGING_CONFIG_PATH": str(self.logging)}
        return Engine(kvferry_config(store=self.address), environment=environment)

    def wait_for_saves(self, total_bytes):
        deadline = time.monotonic() + SAVE_TIMEOUT_S
        while True:
            used = admin.status(Settings(store=self.address))["tiers"]["memory"]["used_bytes"]
            if used >= total_bytes or time.monotonic() > deadline:
                return used
            time.sleep(0.1)

    def transfers(self, decode):
        """The count, seconds and bytes of the hand-offs so far."""
        pattern = r"Loaded \d+ tokens, (\d+) bytes, from hand-off by \S+ in ([\d.]+) ms"
        loads = re.findall(pattern, decode.log.read_text(errors="replace"))
        return len(loads), sum(float(ms) for _, ms in loads) / 1e3, sum(int(n) for n, _ in loads)


class LMCache(Plain):
    hit_source = "external_kv_transfer"

    def __init__(self, stack, folder, store_bytes, mode):
        self.port = free_port()
        command = [
            *("env", f"PYTHONPATH={PEERS['PYTHONPATH']}"),
            *(sys.executable, "-m", "lmcache.v1.multiprocess.server"),
            *("--host", HOST, "--port", self.port, "--l1-size-gb", store_bytes / 2**30),
            *("--no-l1-use-lazy", "--eviction-policy", "LRU", "--disable-observability"),
            *("--supported-transfer-mode", mode),
        ]
        stack.enter_context(running(command, self.port))

    def engine(self):
        extra = {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": self.port}
        return Engine(_peer_config("LMCacheMPConnector", extra), environment=PEERS)


class Nixl(Plain):
    hit_source = "external_kv_transfer"

    def __init__(self, stack, folder, store_bytes, tuned, ucx=None):
        self.tuned, self.spins, self.ucx = tuned, not tuned, ucx or {}

    def engine(self):
        environment = PEERS | {
            **self.ucx,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        config = _peer_config("NixlConnector", {"num_threads": 0} if self.tuned else {})
        if self.tuned:
            config["kv_connector_module_path"] = "benchmarks.vllm_tuned_nixl"
        else:
            # Threads that spin at barriers take turns with NIXL's, and a token takes seconds.
            environment["OMP_WAIT_POLICY"] = "PASSIVE"
            environment["KMP_BLOCKTIME"] = "0"
        return Engine(config, environment=environment)

    def transfers(self, decode):
        names = "xfer_time_seconds_count", "xfer_time_seconds_sum", "bytes_transferred_sum"
        return tuple(decode.metric(f"vllm:nixl_{name}") for name in names)


def _peer_config(connector, extra):
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}

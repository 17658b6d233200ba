"""What a process or a store holds once it has been left alone."""

import contextlib
from pathlib import Path

import psutil

from kvferry.settings import MIB
from kvferry.transfer.peer import SESSIONS_PER_PEER
from kvferry.transfer.protocol import MAX_LANES

# The allocator keeps some of what a peak needed, and the warm-up meets no fault's code.
MEMORY_ALLOWANCE_BYTES = 20 * MIB
_POOLED_CONNECTIONS = SESSIONS_PER_PEER * MAX_LANES + 1
_BUCKET_CONNECTIONS = 64  # obstore keeps one for each request that has run at the same time


def private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def of_process(pid, ports):
    """Pools of connections to the steady node and to the bucket are counted separately."""
    steady_port = ports["node-steady"]
    process = psutil.Process(pid)
    open_now = [each for each in process.net_connections("tcp") if each.status == "ESTABLISHED"]
    served = sum(each.laddr.port == steady_port for each in open_now)
    pooled = served + sum(each.raddr.port == steady_port for each in open_now)
    bucket_connections = sum(each.raddr.port == ports["bucket"] for each in open_now)
    return {
        "private bytes": private_bytes(pid),
        "descriptors": process.num_fds() - pooled - bucket_connections,
        "threads": process.num_threads() - served,
        "shared mappings": Path(f"/proc/{pid}/maps").read_text().count("memfd:kvferry"),
        "pooled connections": pooled,
        "bucket connections": bucket_connections,
    }


def inventory(pid):
    """For finding what has leaked."""
    process = psutil.Process(pid)
    held = [*process.open_files(), *process.net_connections("all"), *process.memory_maps()]
    return "".join(f"{each}\n" for each in held)


def of_store(status, folder):
    """For a store that has been cleared."""
    tiers = status["tiers"].values()
    # The bucket's size includes the objects that record clears.
    local_tiers = [tier for name, tier in status["tiers"].items() if name != "bucket"]
    return {
        "leases": status["leases"],
        "pinned bytes": sum(tier["pinned_bytes"] for tier in tiers),
        "entries": sum(tier["entries"] for tier in tiers),
        "used bytes": sum(tier["used_bytes"] for tier in local_tiers),
        "files": len(list(folder.glob("*"))),
    }


def bytes_in(folder):
    total = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def growth(baseline, now):
    """A line for each figure that is above its baseline. Both map (role, figure) to a number."""
    allowed = {"private bytes": MEMORY_ALLOWANCE_BYTES, "pooled connections": _POOLED_CONNECTIONS}
    allowed["bucket connections"] = _BUCKET_CONNECTIONS
    return [
        f"{role} has {value:,} {figure}, and had {baseline[role, figure]:,}"
        for (role, figure), value in now.items()
        if value > baseline[role, figure] + allowed.get(figure, 0)
    ]

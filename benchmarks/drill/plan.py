"""What the conductor and the actors agree on: who takes part, where, and when they work.

Time is cut into rounds. Every lane, a thread of an actor, starts a round's operations at the same
moment, and the round's fault strikes just after. So a drill that is mostly idle still hits
operations in flight.
"""

import random
from pathlib import Path

import msgspec

from kvferry.settings import MIB

# A steady role is never killed, so that its leaks add up.
NODES = ("node-steady", "node-a", "node-b")
DAMAGED_STORES = ("store-steady", "store-a", *NODES)
# No damage or eviction reaches these, so they must keep all that is flushed.
DURABLE_STORES = ("store-disk", "store-bucket")
STORES = (*DAMAGED_STORES, *DURABLE_STORES)
DISK_STORES = (*DAMAGED_STORES, "store-disk")
BUCKET_STORES = (*NODES, "store-bucket")
CLIENTS = ("client-steady", "client-a")
ENGINES = ("engine-steady", "engine-a", "engine-b")
ROLES = ("etcd", *STORES, *CLIENTS, *ENGINES)
LINKS = ("shm", "cma", "tcp")
PLANTS = ("byte", "hang", "leak")

TIMEOUT_S, LEASE_S = 1.0, 2.0
MEMORY_BYTES, DISK_BYTES = 6 * MIB, 24 * MIB
CLUSTER_BUCKET_BYTES = 192 * MIB
DURABLE_STORE_BYTES = 512 * MIB

DURABLE_ROUTES = (*DURABLE_STORES, "cluster")
DURABLE_NAMESPACE = "durable"
# Each of these runs on its process's main thread, since only that thread can be interrupted.
INTERRUPTED_LANE = "client-steady.interrupted"
DURABLE_LANE = "client-a.durable"
AUDIT = "audit"  # the name of the phase in which each lane checks that its work succeeds

SYSCALL_FAULTS = EMFILE, ENOSPC, EIO, THREAD_LIMIT = "EMFILE", "ENOSPC", "EIO", "thread-limit"
BUCKET_FAULTS = BUCKET_STOP, BUCKET_FREEZE, BUCKET_THROTTLE = "s3-stop", "s3-freeze", "s3-503"
INTERRUPT = "interrupt"


def is_steady(role):
    return role.endswith("-steady")


def stores_of(actor):
    """Steady actors shun the steady store, so that each is alone once the others are killed."""
    return ("store-a", "cluster") if is_steady(actor) else ("store-a", "cluster", "store-steady")


def lanes_of(actor):
    """An engine has one for each link, and a client has two for each store."""
    if actor in ENGINES:
        return [f"{actor}.{link}" for link in LINKS]
    return [f"{actor}.{store}.{number}" for store in stores_of(actor) for number in range(2)]


LANES = [lane for actor in CLIENTS + ENGINES for lane in lanes_of(actor)]
LANES += [INTERRUPTED_LANE, DURABLE_LANE]


class Options(msgspec.Struct):
    seed: int
    minutes: float
    rate: float
    fault_rate: float
    patience: float
    plant: list[str]

    @property
    def round_s(self):
        return 60 / self.fault_rate

    @property
    def recovery_timeout_s(self):
        """Longer than a hang, since a backlog of uploads may have to drain first."""
        return 3 * self.patience

    def dice(self, *purpose):
        return random.Random(repr((self.seed, *purpose)))


class Phase(msgspec.Struct):
    name: str = ""
    first: int = 0  # its rounds
    stop: int = 0
    starts_at: float = 0.0  # by the host's monotonic clock
    round_s: float = 1.0

    def time_of(self, number):
        return self.starts_at + (number - self.first) * self.round_s

    def round_at(self, now):
        return self.first + max(0, int((now - self.starts_at) / self.round_s))


class Plan(msgspec.Struct):
    options: Options
    folder: str
    ports: dict[str, int]

    def path(self, name):
        return Path(self.folder, name)

    def unix(self, name):
        return f"unix://{self.path(name)}.sock"

    def tcp(self, name):
        return f"tcp://127.0.0.1:{self.ports[name]}"

    def address(self, store):
        is_cluster = store == "cluster"
        return f"etcd://127.0.0.1:{self.ports['etcd']}/drill" if is_cluster else self.unix(store)

    def announce(self, phase):
        with self.path("phases").open("ab") as file:
            file.write(msgspec.json.encode(phase) + b"\n")


class PhaseReader:
    """Keeps the file of phases open, so that it can be read when no descriptor is free."""

    def __init__(self, plan):
        self._file = plan.path("phases").open("rb", buffering=0)
        self._partial_line = b""
        self._phase = Phase()

    def read_phase(self):
        """Return the phase that was announced last."""
        *lines, self._partial_line = (self._partial_line + self._file.read()).split(b"\n")
        if lines:
            self._phase = msgspec.json.decode(lines[-1], type=Phase)
        return self._phase

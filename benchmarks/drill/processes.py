"""Starting, signalling and restarting the process of each role, always at the same address."""

import ctypes
import itertools
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from benchmarks.drill.plan import (
    CLUSTER_BUCKET_BYTES,
    DISK_BYTES,
    DURABLE_STORE_BYTES,
    EMFILE,
    ENGINES,
    LEASE_S,
    MEMORY_BYTES,
    NODES,
    STORES,
    TIMEOUT_S,
)
from benchmarks.drill.syscalls import set_active_fault
from benchmarks.s3 import BUCKET
from kvferry.settings import KIB

_PR_SET_PDEATHSIG = 1
_NICENESS = 5  # or busy roles starve the S3 server, which looks like a lasting outage
_prctl = ctypes.CDLL(None).prctl


def choose_ports():
    """Below the range that the kernel hands out, or it could give away a dead role's port."""
    names, ports = ["etcd", "etcd-peers", "bucket", *NODES, *ENGINES], set()
    while len(ports) < len(names):
        port = random.SystemRandom().randrange(20_000, 30_000)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        ports.add(port)
    return dict(zip(names, ports, strict=True))


def _prepare_child():
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(_NICENESS)


def _command(role, plan):
    if role == "etcd":
        clients, peers = (f"http://127.0.0.1:{plan.ports[at]}" for at in ("etcd", "etcd-peers"))
        urls = {"listen-client": clients, "advertise-client": clients}
        urls |= {"listen-peer": peers, "initial-advertise-peer": peers}
        command = ["etcd", *(f"--{name}-urls={url}" for name, url in urls.items())]
        command += ["--data-dir", plan.path("etcd.data"), "--initial-cluster", f"default={peers}"]
        return [*command, "--log-level=error", "--heartbeat-interval=50", "--election-timeout=250"]
    arguments = [role, msgspec.json.encode(plan).decode()]
    if role not in STORES:
        return [sys.executable, "-m", "benchmarks.drill.actor", *arguments]
    command = [sys.executable, "-m", "benchmarks.drill.syscalls", *arguments]
    command += ["serve", "--listen", plan.unix(role), "--memory", MEMORY_BYTES]
    if role == "store-bucket":
        command += ["--object-store", f"s3://{BUCKET}/{role}"]
        return [*command, "--object-store-size", DURABLE_STORE_BYTES]
    command += ["--disk-size", DURABLE_STORE_BYTES if role == "store-disk" else DISK_BYTES]
    if role in NODES:
        command += ["--listen", plan.tcp(role), "--cluster", plan.address("cluster")]
        command += ["--replicas", 2, "--object-store", f"s3://{BUCKET}/cluster"]
        command += ["--object-store-size", CLUSTER_BUCKET_BYTES]
    return [*command, "--disk", plan.path(f"{role}.disk")]


class Process:
    def __init__(self, role, plan, token, aws_variables):
        self.role, self.log = role, plan.path(f"{role}.log")
        self._command = list(map(str, _command(role, plan)))
        self._plan = plan
        self._file_limits = None  # to restore after EMFILE
        set_active_fault(plan, role, None)
        inherited = {
            name: text
            for name, text in os.environ.items()
            if not name.startswith(("KVFERRY_", "AWS_"))
        }
        inherited |= aws_variables
        ours = {"TMPDIR": plan.folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        ours |= {"KVFERRY_TIMEOUT_S": str(TIMEOUT_S), "KVFERRY_LEASE_S": str(LEASE_S)}
        if role not in STORES:  # a client's heap is its program's, and would keep freed buffers
            ours["MALLOC_MMAP_THRESHOLD_"] = str(128 * KIB)
        self._environment = inherited | ours | {"KVFERRY_TOKEN": token, "PYTHONFAULTHANDLER": "1"}
        self._popen = None
        self.started_at = 0.0
        self.state, self.since = "down", 0.0  # or "up", "frozen", "failing" or "stopping"

    @property
    def pid(self):
        return self._popen.pid

    def exit_status(self):
        return self._popen.poll()

    def start(self):
        self.started_at = time.monotonic()
        with self.log.open("ab") as log:
            self._popen = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_prepare_child,
            )
        self._enter("up")

    def kill(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()
        self._enter("down")

    def terminate(self):
        self._popen.terminate()
        self._enter("stopping")

    def freeze(self):
        self._popen.send_signal(signal.SIGSTOP)
        self._enter("frozen")

    def fail_syscalls(self, kind):
        if kind == EMFILE:
            open_fds = {int(path.name) for path in Path(f"/proc/{self.pid}/fd").iterdir()}
            lowest_free_fd = next(fd for fd in itertools.count() if fd not in open_fds)
            _, hard_limit = resource.prlimit(self.pid, resource.RLIMIT_NOFILE)
            limits = lowest_free_fd, hard_limit
            self._file_limits = resource.prlimit(self.pid, resource.RLIMIT_NOFILE, limits)
        set_active_fault(self._plan, self.role, kind)
        self._enter("failing")

    def recover(self):
        """Ends a freeze, or the failures of system calls."""
        if self._file_limits:
            resource.prlimit(self.pid, resource.RLIMIT_NOFILE, self._file_limits)
            self._file_limits = None
        set_active_fault(self._plan, self.role, None)
        self._popen.send_signal(signal.SIGCONT)
        self._enter("up")

    def log_stacks(self):
        """Only for an actor, and one that is at rest."""
        self._popen.send_signal(signal.SIGUSR1)

    def abort(self):
        """Python then writes every thread's stack to the log."""
        self._popen.send_signal(signal.SIGABRT)
        self._popen.wait()
        self._enter("down")

    def _enter(self, state):
        self.state, self.since = state, time.monotonic()

"""All the processes, and the watchdog over them."""

import contextlib
import math
import os
import signal
import time
from collections import Counter, defaultdict

from benchmarks.drill.bucket import FaultyBucket
from benchmarks.drill.client import is_explained_by_fault
from benchmarks.drill.journal import ALIVE, FAILURE, FLUSHED, INJECTED_ERROR, RESTING, Journal
from benchmarks.drill.plan import (
    BUCKET_STORES,
    CLIENTS,
    ENGINES,
    LANES,
    NODES,
    ROLES,
    STORES,
    SYSCALL_FAULTS,
    TIMEOUT_S,
    Phase,
)
from benchmarks.drill.processes import Process
from kvferry.cluster.address import parse_cluster
from kvferry.cluster.registry import open_registry
from kvferry.errors import KVFerryError, PeerError
from kvferry.settings import Settings
from kvferry.store import admin

_TICK_S, _PROBE_S = 0.1, 1.0
_SETTINGS_ERROR_STATUS = 2
_START_S = 300  # the first start compiles kernels


class Stage:
    def __init__(self, plan):
        self.plan, self.journal, self.phase = plan, Journal(plan), Phase()
        self.token = os.urandom(16).hex()
        self.bucket = FaultyBucket(plan, self.journal)
        self.processes = {
            role: Process(role, plan, self.token, self.bucket.variables) for role in ROLES
        }
        self.flushed_keys = defaultdict(list)  # by route, since the last audit
        self.injected_errors = Counter()  # by kind of fault
        self.bucket_hits = {}  # by the name of one run of a store
        self._bucket_fault_ends_at = 0.0
        self.failures = []
        self.outcomes = defaultdict(Counter)  # by phase, then by kind, route and outcome
        self.restarts = 0
        self._recover_at = {}
        self._heard_at = dict.fromkeys([*LANES, *STORES], 0.0)  # of those not known to hang
        self._resting = {}
        plan.announce(self.phase)

    def fail(self, kind, text):
        self.failures.append(f"{kind}: {text}")
        self.journal.write("stage", "verdict", kind, text)

    def settings(self, store, timeout_s):
        return Settings(store=self.plan.unix(store), token=self.token, timeout_s=timeout_s)

    def start(self):
        """Starts or revives every role, and returns once each has shown that it works."""
        self._recover_at = dict.fromkeys(self._recover_at, 0.0)
        began = time.monotonic()
        self._revive("etcd", *STORES)
        self.wait_for(lambda: self._have_spoken(STORES, began))
        self._await_listing()
        self._revive(*CLIENTS, *ENGINES)
        self.wait_for(lambda: self._have_spoken(LANES, began))

    def _revive(self, *roles):
        for role in roles:
            if self.processes[role].state == "down" and role not in self._recover_at:
                self.processes[role].start()

    def _await_listing(self):
        def is_complete():
            if time.monotonic() > deadline:
                raise ChildProcessError("etcd does not list every node")
            with contextlib.suppress(PeerError):
                return len(registry.read().nodes) == len(NODES)

        deadline = time.monotonic() + self.plan.options.patience
        cluster = parse_cluster(self.plan.address("cluster"))
        with contextlib.closing(open_registry(cluster, TIMEOUT_S)) as registry:
            self.wait_for(is_complete)

    def _have_spoken(self, voices, since):
        heard_at = (self._heard_at.get(who, math.inf) for who in voices)
        return not self._recover_at and min(heard_at) > since

    def begin(self, name, rounds, round_s):
        first = self.phase.stop
        self.phase = Phase(name, first, first + rounds, time.monotonic() + 2 * _TICK_S, round_s)
        self.plan.announce(self.phase)

    def await_rest(self):
        lanes = set(LANES)
        self.wait_for(
            lambda: all(
                self._resting.get(lane) == self.phase.name for lane in lanes & set(self._heard_at)
            )
        )

    def interrupt(self, role, kind, outage_s):
        """False if the role has yet to recover from its last fault."""
        if role in self._recover_at:
            return False
        if role == "bucket":
            self.bucket.inject_fault(kind)
            self._bucket_fault_ends_at = math.inf
        elif self.processes[role].state != "up":
            return False
        elif kind not in SYSCALL_FAULTS:
            getattr(self.processes[role], kind)()
        elif self._has_started(role):
            self.processes[role].fail_syscalls(kind)
        else:
            return False  # a process may refuse to start without descriptors or threads
        self._recover_at[role] = time.monotonic() + outage_s
        return True

    def _has_started(self, role):
        heard_at = [at for who, at in self._heard_at.items() if who.partition(".")[0] == role]
        return min(heard_at, default=math.inf) > self.processes[role].started_at

    def wait_for_outages_to_end(self):
        self.wait_for(lambda: not self._recover_at)

    def call_with_retries(self, function):
        """Returns its result. On a busy host, a healthy store can exceed its short timeouts."""
        deadline = time.monotonic() + self.plan.options.recovery_timeout_s
        while True:
            try:
                return function()
            except KVFerryError as error:
                if not is_explained_by_fault(error) or time.monotonic() > deadline:
                    raise
            self.watch_until(time.monotonic() + _TICK_S)

    def wait_for(self, condition):
        while not condition():
            self.watch_until(time.monotonic() + _TICK_S)

    def watch_until(self, moment):
        while (left_s := moment - time.monotonic()) > 0:
            if left_s > _TICK_S / 2:  # or it would make a fault late
                self._read_journal()
                self._probe_stores()
                self._find_hangs()
                for process in self.processes.values():
                    self._tend(process)
                self._recover_bucket_if_due()
            time.sleep(max(0, min(_TICK_S, moment - time.monotonic())))

    def _read_journal(self):
        for at, who, kind, route, outcome in self.journal.news():
            if kind == FAILURE:
                self.failures.append(f"{route}: {who}: {outcome}")
            elif kind == FLUSHED:
                self.flushed_keys[route] += outcome.split(",")
            elif kind == INJECTED_ERROR:
                self.injected_errors[route] += 1
            elif kind == RESTING:
                self._resting[who] = route
            elif kind == ALIVE and who in self._heard_at:
                self._heard_at[who] = at
            elif kind != ALIVE and who in LANES:
                self.outcomes[self.phase.name][kind, route, outcome] += 1

    def _probe_stores(self):
        now = time.monotonic()
        for store in set(STORES) & set(self._heard_at):
            state = self.processes[store].state
            if state == "up" and now > self._heard_at[store] + _PROBE_S:
                self._probe_store(store, 0.5)
            elif state == "failing":  # a new connection needs a descriptor and a thread
                self._probe_store(store, 0.01)

    def _probe_store(self, store, timeout_s):
        with contextlib.suppress(PeerError):
            status = admin.status(self.settings(store, timeout_s))
            self._heard_at[store] = time.monotonic()
            self.bucket_hits[status["name"]] = status["tiers"].get("bucket", {}).get("hits", 0)

    def _recover_bucket_if_due(self):
        if time.monotonic() > self._recover_at.get("bucket", math.inf):
            del self._recover_at["bucket"]
            self.bucket.recover()
            self._bucket_fault_ends_at = time.monotonic()
            self.journal.write("stage", "recover", "bucket")

    def _may_refuse_to_start(self, role):
        """A store does not start if it cannot list its bucket."""
        overlaps_fault = self._bucket_fault_ends_at > self.processes[role].started_at
        return role in BUCKET_STORES and overlaps_fault and not self._has_started(role)

    def _find_hangs(self):
        patience_s = self.plan.options.patience if self.phase.name else _START_S
        for who, heard_at in list(self._heard_at.items()):
            process = self.processes[who.partition(".")[0]]
            silent_s = time.monotonic() - max(heard_at, process.since)
            is_starting = heard_at < process.since
            if process.state == "up" and silent_s > patience_s * (2 if is_starting else 1):
                self.fail("hang", f"{who} has made no progress for {silent_s:.0f} s")
                del self._heard_at[who]

    def _tend(self, process):
        role, now = process.role, time.monotonic()
        if process.state != "down" and (status := process.exit_status()) is not None:
            if status == _SETTINGS_ERROR_STATUS and self._may_refuse_to_start(role):
                self._recover_at[role] = now + _PROBE_S
            # A role that is still starting has no handler for SIGTERM yet.
            elif process.state != "stopping" or status not in (0, -signal.SIGTERM):
                raise ChildProcessError(f"{role} exited with status {status}")
            process.kill()
        if process.state == "stopping" and now > process.since + self.plan.options.patience:
            self.fail("hang", f"{role} did not stop on SIGTERM")
            process.abort()
        if process.state != "stopping" and now > self._recover_at.get(role, now):
            del self._recover_at[role]
            self.restarts += process.state == "down"
            (process.start if process.state == "down" else process.recover)()
            self.journal.write("stage", "recover", role)

    def close(self):
        for process in self.processes.values():
            if process.log.exists() and "Traceback" in process.log.read_text(errors="replace"):
                self.fail("error", f"{process.log.name} has a traceback")
        for who in set(LANES + list(STORES)) - set(self._heard_at):
            if (process := self.processes[who.partition(".")[0]]).state == "up":
                process.abort()
        for process in self.processes.values():
            process.kill()
        self.bucket.close()

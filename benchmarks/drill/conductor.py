"""The course of a drill: warm up, take a baseline, inject faults between audits, and compare."""

import contextlib
import functools
import importlib
import itertools
import math
import os
import time
from collections import Counter

import psutil

from benchmarks.drill import footprint, report
from benchmarks.drill.audit import Auditor
from benchmarks.drill.contents import WrongBytesError
from benchmarks.drill.faults import DAMAGES, damage, schedule
from benchmarks.drill.plan import (
    DAMAGED_STORES,
    DISK_BYTES,
    LANES,
    LEASE_S,
    ROLES,
    STORES,
    Plan,
    is_steady,
)
from benchmarks.drill.processes import choose_ports
from benchmarks.drill.stage import Stage
from kvferry.errors import KVFerryError
from kvferry.store import admin

_CALM_OPERATIONS = 50  # in each lane, at the least
_WARM_SHARE, _CALM_SPEEDUP = 0.1, 8
_ROUNDS_PER_AUDIT = 24
_SETTLE_S, _SAMPLE_S = LEASE_S + 0.5, 0.25


def conduct(options, folder):
    """Prints what happened, and returns the failures."""
    _compile_kernels()
    stage = Stage(Plan(options, str(folder), choose_ports()))
    with contextlib.closing(stage):
        try:
            _conduct(stage, options)
        except (ChildProcessError, KVFerryError) as error:
            stage.fail("error", str(error))
        except WrongBytesError as error:
            stage.fail("wrong bytes", f"audit: {error}")
    return stage.failures


def _compile_kernels():
    """Fills Numba's cache once, or every role would compile the same kernels at the same time."""
    importlib.import_module("benchmarks.drill.actor")
    for module in "cluster.client", "cluster.member", "store.opening":
        importlib.import_module(f"kvferry.{module}")


def _conduct(stage, options):
    rounds = math.ceil(60 * options.minutes / options.round_s)
    calm_rounds = math.ceil(_CALM_OPERATIONS * len(LANES) / (options.rate * options.round_s))
    auditor = Auditor(stage)
    _work_calmly(stage, "warm-up", max(calm_rounds, int(_WARM_SHARE * rounds)))
    auditor.run_audit()
    baseline, _ = _take_stock(stage)
    stage.start()
    began, cpu_s = time.monotonic(), _cpu_s(stage)
    faults = Counter()
    for period in itertools.batched(schedule(options, rounds), _ROUNDS_PER_AUDIT):
        faults += _strike(stage, period)
        auditor.run_audit()
        report.show_progress(stage, faults)
    cores = (_cpu_s(stage) - cpu_s) / (time.monotonic() - began)
    _work_calmly(stage, "recovery", calm_rounds)
    final, disks = _take_stock(stage, baseline)
    for line in footprint.growth(baseline, final):
        stage.fail("leak", line)
    for role in filter(is_steady, ROLES):
        stage.plan.path(f"{role}.held").write_text(footprint.inventory(stage.processes[role].pid))
    for line in report.shortfalls(stage.outcomes, disks):
        stage.fail("no success", line)
    coverage = report.Coverage(
        faults, stage.injected_errors, sum(stage.bucket_hits.values()), auditor.verified_counts
    )
    for line in coverage.list_gaps():
        stage.fail("no coverage", line)
    report.show(stage, coverage, disks, baseline, final, cores)


def _work_calmly(stage, name, rounds):
    stage.start()
    stage.begin(name, rounds, stage.plan.options.round_s / _CALM_SPEEDUP)
    stage.await_rest()


def _strike(stage, faults):
    plan, done = stage.plan, Counter()
    stage.begin("faults", len(faults), plan.options.round_s)
    for number, fault in enumerate(faults, stage.phase.first):
        stage.watch_until(stage.phase.time_of(number) + fault.delay_s)
        if fault.kind in DAMAGES:
            folder = plan.path(f"{fault.role}.disk")
            has_struck = damage(folder, fault.kind, plan.options.dice("damage", number))
        else:
            has_struck = stage.interrupt(fault.role, fault.kind, fault.outage_s)
        if has_struck:
            done[fault.kind, fault.role] += 1
            stage.journal.write("stage", fault.kind, fault.role)
    stage.watch_until(stage.phase.time_of(stage.phase.stop))
    stage.wait_for_outages_to_end()
    stage.start()
    stage.await_rest()
    return done


def _take_stock(stage, baseline=None):
    """Clears the stores and kills all that may be killed. Also gives the disks' counters."""
    stock, disks = {}, Counter()
    _kill_mortals(stage, set(ROLES) - {"etcd", *STORES})
    for store in DAMAGED_STORES:
        settings, folder = stage.settings(store, 10), stage.plan.path(f"{store}.disk")
        disks.update(admin.status(settings)["tiers"]["disk"])
        if (nbytes := footprint.bytes_in(folder)) > DISK_BYTES:
            stage.fail("leak", f"{store} has {nbytes:,} bytes on a disk of {DISK_BYTES:,}")
    for store in STORES:
        stage.call_with_retries(functools.partial(admin.clear, stage.settings(store, 10), None))

    def of_store(store):
        status = admin.status(stage.settings(store, 10))
        return footprint.of_store(status, stage.plan.path(f"{store}.disk"))

    def of_process(role):
        return footprint.of_process(stage.processes[role].pid, stage.plan.ports)

    stock |= _settled(stage, of_store, STORES, baseline, 2 * _SAMPLE_S)
    _kill_mortals(stage, ROLES)
    steady = list(filter(is_steady, ROLES))
    stock |= _settled(stage, of_process, steady, baseline, _SETTLE_S)
    for role in set(steady) - set(STORES):
        stage.processes[role].log_stacks()
    return stock, disks


def _kill_mortals(stage, roles):
    for role in roles:
        if not is_steady(role):
            stage.processes[role].kill()


def _settled(stage, measure, roles, baseline, settle_s):
    """The least of each figure, since probes and heartbeats come and go.

    A baseline takes `settle_s`. A comparison may take three times that to come down to it.
    """
    least, deadline = {}, time.monotonic() + settle_s * (3 if baseline else 1)
    while not least or time.monotonic() < deadline:
        stage.watch_until(time.monotonic() + _SAMPLE_S)
        for role in roles:
            for figure, value in measure(role).items():
                least[role, figure] = min(value, least.get((role, figure), value))
        if baseline and not footprint.growth(baseline, least):
            break
    return least


def _cpu_s(stage):
    """Of this process and all of its children, living or dead."""
    living = [each.pid for each in stage.processes.values() if each.state != "down"]
    living.append(stage.bucket.pid)
    return sum(os.times()[:4]) + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in living)

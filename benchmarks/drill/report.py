"""The counts, and whether enough succeeded for the checks to mean something."""

from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.drill.footprint import private_bytes
from benchmarks.drill.plan import (
    BUCKET_FAULTS,
    BUCKET_THROTTLE,
    DURABLE_ROUTES,
    INTERRUPT,
    LINKS,
    SYSCALL_FAULTS,
    is_steady,
    stores_of,
)
from kvferry.settings import MIB

_MUST_SUCCEED = [("pull", link) for link in LINKS]
_MUST_SUCCEED += [(kind, store) for kind in ("get", "load") for store in stores_of("client-a")]
_LEAST_SHARE, _ENOUGH_TO_JUDGE = 0.2, 100


class Coverage(NamedTuple):
    """What the drill exercised. A check that never applied proves nothing."""

    faults: Counter  # by kind and role
    injected_errors: Counter  # the calls that a fault made fail, by its kind
    bucket_hits: int
    verified_entries: Counter  # that were flushed and then read back, by route

    def list_gaps(self):
        kinds = {kind for kind, _ in self.faults}
        gaps = [f"{kind} never happened" for kind in BUCKET_FAULTS if kind not in kinds]
        for kind in (*SYSCALL_FAULTS, BUCKET_THROTTLE, INTERRUPT):
            if not self.injected_errors[kind]:
                gaps.append(f"{kind} made no call fail")
        if not self.bucket_hits:
            gaps.append("nothing was read from the bucket")
        for route in DURABLE_ROUTES:
            if not self.verified_entries[route]:
                gaps.append(f"no flushed entry was read back from {route}")
        return gaps


def shortfalls(outcomes, disks):
    """Hits and hand-offs must go on among the faults, and come back unaided after them."""
    lines = [] if disks["hits"] else ["nothing was read from a disk"]
    for phase in "warm-up", "faults", "recovery":
        rows = _by_operation(outcomes[phase])
        for kind, route in _MUST_SUCCEED:
            good, total = rows[kind, route]["ok"], rows[kind, route].total()
            if phase == "faults" and total < _ENOUGH_TO_JUDGE:  # one outage may have covered them
                continue
            if good <= _LEAST_SHARE * total:
                lines.append(f"{kind} by {route} worked {good} times of {total} in the {phase}")
    return lines


def _by_operation(outcomes):
    rows = defaultdict(Counter)
    for (kind, route, outcome), count in sorted(outcomes.items()):
        rows[kind, route][outcome] = count
    return rows


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def show_progress(stage, faults):
    steady = [process for role, process in stage.processes.items() if is_steady(role)]
    sizes = " ".join(f"{private_bytes(process.pid) / MIB:.0f}" for process in steady)
    totals = {"operations": stage.outcomes["faults"].total(), "faults": faults.total()}
    totals["failures"] = len(stage.failures)
    print(f"{_listed(totals)}; the steady roles hold {sizes} MiB", flush=True)


def show(stage, coverage, disks, baseline, final, cores):
    faults = coverage.faults
    outcomes = stage.outcomes["faults"]
    print("Operations among the faults:")
    for (kind, route), row in _by_operation(outcomes).items():
        print(f"  {kind:9}{route:13}{_listed(dict(row.most_common()))}")
    print("Faults:")
    for kind in sorted({kind for kind, _ in faults}):
        roles = {role: count for (each, role), count in sorted(faults.items()) if each == kind}
        print(f"  {kind:13}{_listed(roles)}")
    print(f"Calls that were made to fail: {_listed(coverage.injected_errors)}.")
    print(f"Flushed entries that were read back: {_listed(coverage.verified_entries)}.")
    print(f"Stores read at least {coverage.bucket_hits:,} entries from the bucket.")
    print("At the baseline, and at the end:")
    for role in dict.fromkeys(role for role, _ in final):
        figures = [key for key in final if key[0] == role]
        pairs = (f"{key[1]} {baseline[key]:,} -> {final[key]:,}" for key in figures)
        print(f"  {role:14}{', '.join(pairs)}")
    print(
        f"Since their last start, stores read {disks['hits']:,} entries from disk, "
        f"and found {disks['damaged_entries']:,} damaged."
    )
    cancelled = sum(count for key, count in outcomes.items() if key[2] == "cancelled")
    totals = {"operations": outcomes.total(), "faults": faults.total()}
    totals |= {"restarts": stage.restarts, "cancellations": cancelled}
    print(f"Seed {stage.plan.options.seed}: {_listed(totals)}, on {cores:.2f} cores.")

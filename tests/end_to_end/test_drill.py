import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import kvferry
from benchmarks.drill import audit, contents, faults, plan, report
from benchmarks.drill.plan import LINKS, PLANTS, ROLES, Options, is_steady, stores_of


def options(seed):
    return Options(seed, minutes=30, rate=64, fault_rate=24, patience=30, plant=[])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_drill_finds_the_planted_defects_and_nothing_else():
    flags = ["--seed", "1", "--minutes", "0.15", "--fault-rate", "120"]
    command = [sys.executable, "-m", "benchmarks.drill", *flags, "--plant", *PLANTS]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    found = re.findall(r"^FAILED (.*)", done.stdout, re.MULTILINE)
    leaks = "private bytes", "descriptors", "threads", "shared mappings"
    planted = [
        r"wrong bytes: client-steady\S+ key \d+ has 1 wrong of",
        r"hang: client-steady.store-a.1 has made no progress",
        r"leak: store-steady has 2 files",
        *(rf"leak: client-steady has \S+ {figure}" for figure in leaks),
    ]
    matches = [sum(bool(re.match(pattern, line)) for line in found) for pattern in planted]
    assert (matches, len(found)) == ([1] * len(planted), len(planted)), done.stdout + done.stderr
    assert done.returncode == 1


def test_the_seed_fixes_a_schedule_with_every_fault_for_every_role():
    first, again, other = (list(faults.schedule(options(seed), 120)) for seed in (1, 1, 2))
    assert first == again != other
    for role in ROLES:
        kinds = {fault.kind for fault in first if fault.role == role} - set(faults.DAMAGES)
        expected = {"freeze"} if is_steady(role) else {"freeze", "kill", "terminate"}
        if role != "etcd":
            expected |= {plan.EMFILE, plan.THREAD_LIMIT}
        if role in plan.DISK_STORES:
            expected |= {plan.ENOSPC, plan.EIO}
        assert kinds == expected
    assert {fault.kind for fault in first[:12]} >= {*plan.SYSCALL_FAULTS, *plan.BUCKET_FAULTS}
    damaged_roles = {fault.role for fault in first if fault.kind in faults.DAMAGES}
    assert damaged_roles == set(plan.STORES) - set(plan.DURABLE_STORES)


def test_coverage_reports_each_thing_that_was_not_exercised():
    error_kinds = [*plan.SYSCALL_FAULTS, plan.BUCKET_THROTTLE, plan.INTERRUPT]
    complete = report.Coverage(
        faults=Counter((kind, "bucket") for kind in plan.BUCKET_FAULTS),
        injected_errors=Counter(error_kinds),
        bucket_hits=1,
        verified_entries=Counter(plan.DURABLE_ROUTES),
    )
    assert complete.list_gaps() == []
    assert complete._replace(bucket_hits=0).list_gaps() == ["nothing was read from the bucket"]
    for field, names in [
        ("faults", plan.BUCKET_FAULTS),
        ("injected_errors", error_kinds),
        ("verified_entries", plan.DURABLE_ROUTES),
    ]:
        gaps = complete._replace(**{field: Counter()}).list_gaps()
        assert all(name in gap for name, gap in zip(names, gaps, strict=True))


def test_audit_tells_a_lost_entry_from_a_late_or_a_wrong_one():
    def put_late_entry(_):
        store.put(["late"], [contents.value_of("late")])

    with kvferry.connect(memory="16MiB") as store:
        store.put(["kept", "wrong"], [contents.value_of("kept"), b"other bytes"])
        assert audit.find_lost_keys(store, ["kept", "lost"], 0, put_late_entry) == ["lost"]
        assert audit.find_lost_keys(store, ["kept", "late"], 60, put_late_entry) == []
        with pytest.raises(contents.WrongBytesError):
            audit.find_lost_keys(store, ["wrong"], 0, put_late_entry)


@pytest.mark.parametrize("phase", ["warm-up", "faults", "recovery"])
def test_a_drill_that_only_misses_fails(phase):
    work = [("pull", link) for link in LINKS]
    work += [(kind, store) for kind in ("get", "load") for store in stores_of("client-a")]
    outcomes = defaultdict(lambda: Counter({(*each, "ok"): 100 for each in work}))
    assert not report.shortfalls(outcomes, {"hits": 1})
    assert report.shortfalls(outcomes, {"hits": 0})
    outcomes[phase] = Counter({(*each, "miss"): 100 for each in work})
    assert len(report.shortfalls(outcomes, {"hits": 1})) == len(work)


def test_the_kv_of_another_prefix_is_wrong():
    ours = contents.prompt_of(1, 64)
    theirs = np.concatenate([[7], ours[1:]])
    contents.require(contents.kv_of(ours)[:48], "KV", contents.kv_of(ours[:48]))
    with pytest.raises(contents.WrongBytesError):
        contents.require(contents.kv_of(theirs)[-1], "KV", contents.kv_of(ours)[-1], 0)

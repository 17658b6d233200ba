import json
import os
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from kvferry.cli.steps_command import steps
from kvferry.errors import LimitError, SettingsError
from kvferry.telemetry.step_report import format_table, merge_dir
from kvferry.telemetry.steps import MAX_COUNTERS, VARIABLE, StepStats, timed_stage
from tests.support.waiting import eventually

FIVE = {"count": 5, "sum_ms": 110, "mean_ms": 22, "p50_ms": 3, "p95_ms": 100, "max_ms": 100}
ONES = {"count": 5, "sum_ms": 5, "mean_ms": 1, "p50_ms": 1, "p95_ms": 1, "max_ms": 1}


@pytest.fixture
def out(folder, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(folder / "steps"))
    return folder / "steps"


def record(role, samples, name="a"):
    stats = StepStats(role)
    for ms in samples:
        stats.add(name, ms)
    stats.flush()


def write(path, role, **counters):
    path.write_text(json.dumps({"role": role, "counters": counters}))


def counts(out, role):
    StepStats(role).flush()
    return {name: each["count"] for name, each in merge_dir(out)["roles"][role].items()}


def run(code):
    head = "from kvferry.telemetry.steps import StepStats; stats = StepStats('r')\n"
    subprocess.run([sys.executable, "-c", head + code], check=True, timeout=60)


def command(*arguments):
    app = typer.Typer()
    app.command()(steps)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_when_off_nothing_happens(folder, monkeypatch):
    monkeypatch.chdir(folder)
    stats = StepStats("r")
    stats.add("a", 1)
    with stats.timed("b"):
        pass
    stats.flush()
    assert stats.wrap("c", len) is len is timed_stage("load")(len)
    assert not stats.enabled
    assert not list(folder.iterdir())


def test_the_file_holds_the_documented_fields(out):
    record("r", [1, 2, 3, 4, 100])
    (path,) = out.iterdir()
    assert path.name == f"r_{os.getpid()}.json"
    histogram = [[1, 1], [2, 1], [3, 1], [4, 1], [100, 1]]
    expected = {"role": "r", "counters": {"a": FIVE | {"histogram": histogram}}}
    assert json.loads(path.read_text()) == expected


def test_percentiles_merge_truly_with_histograms_and_by_the_worst_without(out):
    record("r", [1, 2, 3, 4, 100])
    both = {"count": 10, "sum_ms": 115, "mean_ms": 11.5, "p95_ms": 100, "max_ms": 100}
    for extra, p50 in ({}, 3), ({"histogram": [[1, 5]]}, 1):
        write(out / "r_1.json", "r", a=ONES | extra, b=ONES)
        merged = merge_dir(out)
        assert merged["roles"]["r"]["a"] == both | {"p50_ms": p50}
        shares = [(row["counter"], row["share_of_frame"]) for row in merged["attribution"]]
        assert shares == [("a", 11.5 / 80), ("b", 1 / 80)]
    assert "80 ms" in format_table(merged).splitlines()[0]


@pytest.mark.parametrize(("count", "error"), [(4096, 0), (100_000, 0.004)])
def test_percentiles_against_sorting(out, count, error):
    rng = random.Random(0)
    samples = sorted(rng.lognormvariate(0, 2) for _ in range(count))
    record("r", rng.sample(samples, count))
    found = merge_dir(out)["roles"]["r"]["a"]
    for name, share in ("p50_ms", 0.5), ("p95_ms", 0.95):
        assert abs(found[name] / samples[round((count - 1) * share)] - 1) <= error
    assert (found["count"], found["max_ms"]) == (count, samples[-1])
    assert found["sum_ms"] == pytest.approx(sum(samples))
    assert next(out.iterdir()).stat().st_size < 150_000


def test_blocks_and_calls_are_timed_even_when_they_raise(out):
    stats = StepStats("kvferry")
    with pytest.raises(KeyError), stats.timed("block"):
        {}[threading.Event().wait(0.01)]
    load = timed_stage("load")(lambda a, b: a / b)
    assert load(6, b=3) == 2
    with pytest.raises(ZeroDivisionError):
        load(1, 0)
    assert counts(out, "kvferry") == {"block": 1, "kvferry.load_ms": 2}
    assert merge_dir(out)["roles"]["kvferry"]["block"]["sum_ms"] >= 10


def test_instrumenting_twice_counts_once(out):
    scheduler = SimpleNamespace(schedule=lambda: 2, update_from_output=lambda a, b: a * b)
    core = SimpleNamespace(scheduler=scheduler)
    core.step_fn = lambda b: scheduler.update_from_output(scheduler.schedule(), b=b)
    for _ in range(2):
        StepStats("core").instrument_engine_core(core)
    assert core.step_fn(5) == 10
    names = "sched.schedule_ms", "sched.update_from_output_ms", "core.step_ms"
    assert counts(out, "core") == dict.fromkeys(names, 1)


def test_threads_and_objects_of_one_role_lose_no_sample(out):
    threads = [threading.Thread(target=record, args=("r", range(20_000))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts(out, "r") == {"a": 80_000}


def test_each_fork_writes_its_own_samples_at_exit(out):
    run("""
import multiprocessing, os, sys
call = stats.wrap('call', int)
call()
child = multiprocessing.get_context('fork').Process(target=lambda: (call(), call()))
child.start()
child.join()
if not os.fork():
    sys.exit(call() + call() + call())
os.wait()
""")
    files = [json.loads(path.read_text()) for path in out.iterdir()]
    assert sorted(each["counters"]["call"]["count"] for each in files) == [1, 2, 3]


def test_an_idle_process_writes_unasked(out, monkeypatch):
    monkeypatch.setattr("kvferry.telemetry.steps.WRITE_EVERY_S", 0.05)
    StepStats("r").add("a", 1)
    eventually(lambda: out.exists() and merge_dir(out)["files"] == 1)


def test_a_folder_that_cannot_be_written_is_reported_once_and_tried_again(out, caplog):
    out.touch()
    record("r", [1])
    record("r", [1])
    assert caplog.text.count("Cannot write step statistics") == 1
    out.unlink()
    assert counts(out, "r") == {"a": 2}


def test_bad_input_is_refused(out):
    with pytest.raises(SettingsError, match="cannot name a file"):
        StepStats("../up")
    stats = StepStats("r")
    for ms in -1, float("nan"), float("inf"):
        with pytest.raises(LimitError, match="duration"):
            stats.add("a", ms)
    for number in range(MAX_COUNTERS):
        stats.add(str(number), 1)
    with pytest.raises(LimitError, match="counters"):
        stats.add("one more", 1)
    assert len(counts(out, "r")) == MAX_COUNTERS
    with pytest.raises(SettingsError, match="frame"):
        merge_dir(out, frame_ms=0)
    with pytest.raises(SettingsError, match=VARIABLE):
        merge_dir(out / "absent")


def test_the_command_names_and_skips_torn_and_foreign_files(folder):
    assert "no step statistics" in str(command(folder).exception)
    write(folder / "good.json", "r\x1b[2J", a=FIVE | {"count": 5.0})
    write(folder / "nan.json", "r", a=FIVE | {"sum_ms": "nan"})
    write(folder / "negative.json", "r", a=FIVE | {"count": -1})
    write(folder / "uneven.json", "r", a=FIVE | {"histogram": [[1, 4]]})
    (folder / "torn.json").write_text((folder / "good.json").read_text()[:40])
    (folder / "deep.json").write_text('{"x":' + "[" * 100_000)
    (folder / "photo.png").write_bytes(b"\x89PNG\xff")
    os.mkfifo(folder / "pipe.json")
    bad = sorted(path.name for path in folder.iterdir() if path.name != "good.json")

    table = command(folder, "--frame-ms", 44)
    assert table.exit_code == 0
    assert [line.split()[1] for line in table.stderr.splitlines()] == [f"{name}:" for name in bad]
    assert "44 ms" in table.stdout
    assert "50.0%" in table.stdout
    assert "\x1b" not in table.stdout
    merged = json.loads(command(folder, "--json").stdout)
    assert merged["roles"] == {"r\x1b[2J": {"a": FIVE}}
    assert [each["file"] for each in merged["skipped"]] == bad


def test_the_vllm_plugins_do_nothing_unless_asked():
    run("""
import sys
from kvferry.engines.vllm_steps import register
from kvferry.engines.omni import register_in_stage
register(), register_in_stage()
assert not {'vllm', 'vllm_omni', 'numba', 'kvferry.engines.vllm'} & set(sys.modules)
""")

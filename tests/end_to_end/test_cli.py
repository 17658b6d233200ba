import json
import signal
import subprocess
import sys

import pytest

import kvferry
from kvferry.bench.serving import serve
from kvferry.settings import MIB
from tests.support.agents import LOOPBACK


def cli(*arguments, status=0):
    command = [sys.executable, "-m", "kvferry", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if status else done.stdout


def test_serve_status_clear_and_stop(address, folder):
    with serve("--listen", address, "--listen", LOOPBACK, "--memory", "2 mib") as server:
        for namespace in ("", "a", "b"):
            with kvferry.connect(address, namespace=namespace) as store:
                store.put(["k"], [bytes(1024)])
        memory = json.loads(cli("status", server.addresses[1], "--json"))["tiers"]["memory"]
        assert (memory["used_bytes"], memory["budget_bytes"]) == (3072, 2 * MIB)
        assert "3 KiB of 2 MiB, 3 entries" in cli("status", address)
        assert "is taken" in cli("serve", "--listen", address, status=1)
        assert json.loads(cli("clear", address, "--namespace", "a", "--json")) == {
            "removed_entries": 1
        }
        assert cli("clear", address) == "Removed 2 entries.\n"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
    assert not list(folder.iterdir())
    assert "Cannot reach" in cli("status", address, status=1)


def test_a_token_guards_a_store_over_tcp(monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "right")
    with serve("--listen", LOOPBACK, "--memory", "1MiB") as server:
        assert "Serving" in cli("status", server.addresses[0])
        monkeypatch.setenv("KVFERRY_TOKEN", "wrong")
        assert "token was refused" in cli("clear", server.addresses[0], status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["serve", "--memroy", "1GiB"], 2, "--memory"),
        (["serve", "--memory", "8G"], 2, "8GB or 8GiB"),
        (["serve", "--memory", "900TiB"], 1, "Lower --memory"),
        (["serve", "--listen", "localhost:7000"], 2, "tcp://HOST:PORT"),
        (["serve", "--listen", "unix:///no/such/folder/a.sock"], 2, "folder that exists"),
        (["bench", "rdma"], 2, "Choose from"),
    ],
)
def test_mistakes_fail_at_once_and_name_the_fix(arguments, status, text):
    assert text in cli(*arguments, status=status)


def test_importing_and_the_command_line_load_nothing_heavy():
    code = "import sys, kvferry, kvferry.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "torch", "transformers"} & set(loaded)


@pytest.mark.slow
def test_bench_times_every_case():
    flags = "--total", "4MiB", "--size", "5000", "--repeats", "1", "--json"
    rows = json.loads(cli("bench", *flags))
    rows = [row for row in rows if row["case"] != "cuda-ipc"]  # tests/gpu has that
    cases = {"shm", "cma", "no-cma", "nixl", "tcp", "tls", "store", "store-tcp"}
    assert {row["case"] for row in rows} == cases
    assert all(row["seconds"] > 0 for row in rows)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_on_the_real_model():
    report = json.loads(cli("demo", "--json"))
    _, handed, _, stored = report["runs"]
    assert handed["reused_tokens"] == handed["prompt_tokens"] - 1
    assert (stored["link"], stored["reused_tokens"] > 2000) == ("shm", True)
    for run in (handed, stored):
        assert run["logit_difference"] < 1e-3
        assert run["same_answer"]
    assert "Ingrid" in handed["answer"]


def test_serve_takes_a_file_of_settings(address, folder):
    (folder / "kvferry.toml").write_text(f'listen = "{address}"\nmemory = "2MiB"')
    with serve("--config", str(folder / "kvferry.toml"), "--quota", "a=1MiB", "--ttl-s", "60"):
        assert "namespace 'a': 0 B of 1 MiB" in cli("status", address)

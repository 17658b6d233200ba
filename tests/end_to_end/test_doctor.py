import json
import subprocess
import sys

import pytest
import torch

import kvferry
from kvferry.bench.serving import serve
from tests.support.agents import LOOPBACK
from tests.support.cluster import NameServer, node_here

pytestmark = pytest.mark.slow


def doctor(*arguments):
    command = [sys.executable, "-m", "kvferry", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def links_of(*arguments):
    report = json.loads(doctor(*arguments, "--json").stdout)
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert 0 < report["host"]["default_store_bytes"] < report["host"]["free_bytes"]
    return {trial.pop("link"): trial for trial in report["links"]}


def test_on_this_host():
    links = links_of()
    assert all(links[name]["gb_per_s"] > 0 for name in ("shm", "cma", "nixl", "tcp"))
    assert links["nixl"]["note"].startswith("not chosen: ")
    assert links["cuda-ipc"]["works"] == torch.cuda.is_available()
    assert links["cuda-ipc"]["works"] or links["cuda-ipc"]["note"] == "torch finds no GPU"


def test_a_store_is_timed_and_left_as_it_was(address):
    with serve("--listen", address, "--listen", LOOPBACK, "--memory", "64MiB") as server:
        assert links_of(address)["shm"]["gb_per_s"] > 0
        links = links_of(server.addresses[1])
        assert [name for name in links if links[name]["works"]] == ["tcp"]
        assert "reached by TCP" in links["shm"]["note"]
        with kvferry.connect(address) as store:
            assert store.status()["tiers"]["memory"]["entries"] == 0


def test_an_engine_and_an_address_where_nothing_runs(address):
    with kvferry.Agent(listen=address, links="cma,tcp"):
        text = " ".join(doctor(address).stdout.split())
    assert "shm no not among the peer's links" in text
    assert "cma works" in text
    gone = doctor(address)
    assert (gone.returncode, "Cannot reach" in gone.stderr) == (1, True)


def test_each_node_of_a_cluster():
    with NameServer(["127.0.0.1", "127.0.0.2"]) as names:
        peers = [f"tcp://{ip}:{names.node_port}" for ip in names.ips]
        with node_here(names.address, peers[0]):
            result = doctor(names.address, "--json")
    links = json.loads(result.stdout)["links"]
    tcp = {trial["peer"]: trial["works"] for trial in links if trial["link"] == "tcp"}
    assert (result.returncode, tcp) == (1, {peers[0]: True, peers[1]: False})

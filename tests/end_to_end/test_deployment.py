"""The commands and variables of deploy/, moved to loopback and a folder of the test's own."""

import contextlib
import grp
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import requests
import yaml

import kvferry
from benchmarks.processes import HOST, free_port
from kvferry.bench.serving import serve
from kvferry.settings import Settings
from tests.support.cluster import NameServer

DEPLOY = Path(__file__).parents[2] / "deploy"

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def deployed(arguments, variables, moves, monkeypatch):
    def moved(text):
        return re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], text)

    names = {f"KVFERRY_{name.upper()}" for name in Settings.__struct_fields__}
    assert variables.keys() - names == {"NUMBA_CACHE_DIR"}
    assert arguments[0] == "serve"
    with monkeypatch.context() as patch:
        for name in variables.keys() & names:
            patch.setenv(name, moved(variables[name]))
        patch.setenv("KVFERRY_MEMORY", "16MiB")
        with serve(*map(moved, arguments[1:])) as server:
            patch.undo()
            yield
            server.process.terminate()
            assert server.process.wait(20) == 0


def pairs(lines):
    return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))


def keeps_an_entry(address, **settings):
    with kvferry.connect(address, **settings) as store:
        return store.put(["k"], [b"v"]) and store.get(["k"]) == [b"v"]


def test_the_systemd_unit(folder, monkeypatch):
    unit = (DEPLOY / "kvferry.service").read_text()
    variables = pairs(re.findall("^Environment=(.*)", unit, re.MULTILINE))
    variables["KVFERRY_SOCKET_GROUP"] = grp.getgrgid(os.getgid()).gr_name
    program, *arguments = shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1])
    assert Path(sys.executable).with_name(Path(program).name).exists()
    with deployed(arguments, variables, {"/run/kvferry": str(folder)}, monkeypatch):
        assert keeps_an_entry(f"unix://{folder}/store.sock")


def test_the_pod_in_its_image(folder, monkeypatch):
    variables = pairs(re.findall("^ENV (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE))
    *_, stores = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (container,) = stores["spec"]["template"]["spec"]["containers"]
    given = {"KVFERRY_TOKEN": "secret", "KVFERRY_ADVERTISE_HOST": HOST}
    variables |= {each["name"]: given[each["name"]] for each in container["env"]}
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    with NameServer([HOST]) as names, requests.Session() as kubelet:
        kubelet.trust_env, http = False, f"{HOST}:{free_port()}"
        moves = {
            f"dns://kvferry:{ports['store']}": names.address,
            f"0.0.0.0:{ports['store']}": f"{HOST}:{names.node_port}",
            f"0.0.0.0:{ports['http']}": http,
            "/var/lib/kvferry": str(folder),
            "GiB": "MiB",
        }
        with deployed(container["args"], variables, moves, monkeypatch):
            for probe in "startupProbe", "livenessProbe", "readinessProbe":
                assert kubelet.get(f"http://{http}{container[probe]['httpGet']['path']}").ok
            assert keeps_an_entry(names.address, token="secret")

"""The queries in deploy/, on a real Prometheus that scrapes a store and vLLM's scheduler."""

import contextlib
import json
import re
import resource
import shutil
import time
import urllib.parse
import urllib.request
from pathlib import Path

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorProm
from vllm.v1.metrics.prometheus import unregister_vllm_metrics

import kvferry
from benchmarks.processes import HOST, free_port, running
from kvferry.bench.serving import serve
from kvferry.settings import KIB
from tests.support.agents import LOOPBACK
from tests.support.disk import damage, names, push_out, put
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of, save_checkpoint
from tests.vllm.support.simulated import Engine, Plan

ROOT = Path(__file__).parents[2]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
VARIABLES = {"$store": ".*", "$engine": ".*", "$__rate_interval": "1m"}


class Prometheus:
    def __init__(self, port):
        self._url = f"http://{HOST}:{port}/api/v1/"

    def _ask(self, path, **parameters):
        with OPENER.open(f"{self._url}{path}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def values(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        return [float(each["value"][1]) for each in self._ask("query", query=query)["result"]]

    def await_scrapes(self):
        """Until both targets have been scraped twice more."""
        for _ in range(2):
            fresh = f"timestamp(up) > {time.time()}"
            eventually(lambda fresh=fresh: len(self.values(fresh)) == 2, 60)

    def rules(self):
        groups = self._ask("rules")["groups"]
        return {rule["name"]: rule for group in groups for rule in group["rules"]}

    def raised(self):
        """The alerts whose condition holds, whether or not it has yet for long enough."""
        return {
            name.removeprefix("KVFerry") for name, rule in self.rules().items() if rule["alerts"]
        }

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.rules()
        return False


@contextlib.contextmanager
def prometheus(folder, targets):
    program = shutil.which(ROOT / ".venv-programs/bin/prometheus") or shutil.which("prometheus")
    assert program, "Run scripts/setup programs."
    rules = (ROOT / "deploy/prometheus-alerts.yml").read_text()
    (folder / "rules.yml").write_text(rules.replace("lease_seconds > 60", "lease_seconds > 1"))
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": name, "static_configs": [{"targets": [f"{HOST}:{port}"]}]}
            for name, port in targets.items()
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    port = free_port()
    flags = f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"
    with running([program, *flags, f"--web.listen-address={HOST}:{port}"], port):
        eventually((server := Prometheus(port)).is_ready, 60)
        yield server


class Engines:
    """Their statistics reach Prometheus through vLLM's own code, as on its server."""

    def __init__(self, stack, checkpoint, address):
        self._stack, self._checkpoint, self._address = stack, checkpoint, address
        self.first = self.start()
        labels = ["model_name", "engine"], {0: ["tiny", "0"]}
        self._metrics = KVConnectorProm(self.first.core.vllm_config, *labels)
        stack.callback(unregister_vllm_metrics)
        server, _ = prometheus_client.start_http_server(0, HOST)
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        self.port = server.server_port

    def start(self, plan=None, **settings):
        engine = Engine(self._checkpoint, plan or Plan(), **{"store": self._address} | settings)
        self._stack.callback(engine.close)
        return engine

    def serve(self, engine, seed, params=None):
        engine.generate(prompt_of(100, seed), 2, params)
        engine.forget()
        self.observe(engine)

    def observe(self, engine):
        while engine.stats:
            self._metrics.observe(engine.stats.pop(0), 0)


def test_every_panel_has_data_and_each_alert_is_raised_by_its_fault(folder, address):
    disk, port = folder / "disk", free_port()
    flags = "--listen", address, "--listen", LOOPBACK, "--http", f"{HOST}:{port}"
    sizes = "--memory", "256KiB", "--disk", str(disk), "--disk-size", "64MiB"
    with contextlib.ExitStack() as stack:
        serving = stack.enter_context(serve(*flags, *sizes))
        store = stack.enter_context(kvferry.connect(address))
        engines = Engines(stack, save_checkpoint("llama", folder / "model"), address)
        engine, prefill = engines.first, engines.start(Plan(tp=2), lease_s=0.5)
        server = stack.enter_context(prometheus(folder, {"store": port, "vllm": engines.port}))
        expected = set()

        def raises(*alerts):
            expected.update(alerts)
            server.await_scrapes()
            eventually(lambda: server.raised() >= expected)
            assert server.raised() == expected

        server.await_scrapes()
        for seed in range(2):
            engines.serve(engine, seed)
            engines.serve(engine, seed)
            engines.serve(engine, 10 + seed, prefill.prefill(prompt_of(100, 10 + seed)))
            prefill.run_until(lambda: not prefill.scheduler.has_requests())
            raises()

        store.clear()
        for seed in 0, 1:
            engines.serve(engine, seed)
        raises("StoreTooSmall")
        push_out(store, 256 * KIB)
        damage(disk)
        engines.serve(engine, 0)
        raises("DiskDamage")
        engines.serve(engines.start(Plan(backend="CPU_ATTN", block=32)), 0)
        raises("EnginesIncompatible")
        engines.serve(engines.start(store=serving.addresses[1]), 2)
        raises("StoreOnSlowLink", "EngineOnSlowLink")
        params = prefill.prefill(prompt_of(100, 3))
        prefill.run_until(lambda: not prefill.scheduler.has_requests())
        engines.observe(prefill)
        engines.serve(engine, 3, params)
        raises("TicketsExpiring", "HandOffsFailing")
        resource.prlimit(serving.process.pid, resource.RLIMIT_FSIZE, (1, 1))
        put(store, names(4))
        raises("DiskLosingWrites")
        store.put(["slow"], [b"."], confirm=lambda: raises("LeaseStuck") or True)

        dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
        targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
        queries = [target["expr"] for target in targets]
        queries += re.findall(r"label_values\((.*?),", json.dumps(dashboard["templating"]))
        assert len(queries) > 25
        assert [each for each in queries if not any(v >= 0 for v in server.values(each))] == []
        assert server.values("sum(kvferry_prompt_tokens_total{outcome='peer'})") == [2 * 99]

        serving.process.kill()
        engines.serve(engine, 4)
        expected.remove("LeaseStuck")
        raises("StoreDown", "EngineWithoutStore")
        rules = server.rules()
    assert {f"KVFerry{name}" for name in {*expected, "LeaseStuck"}} == rules.keys()
    assert {rule["health"] for rule in rules.values()} == {"ok"}
    assert "error" not in json.dumps([rule["alerts"] for rule in rules.values()])

"""The real `vllm-router --policy kv_aware`, subscribed to the KV events of simulated engines."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from vllm.config.kv_events import KVEventsConfig
from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved

import kvferry
from benchmarks.processes import HOST
from benchmarks.vllm_servers import count_router_events, launch_router
from kvferry.engines.vllm import events
from kvferry.engines.vllm.modules import call_before
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.vllm.support.checkpoints import prompt_of

pytestmark = pytest.mark.slow

MODEL = "tiny"
BLOCK_TOKENS = 16
PROMPT_BLOCKS = 6


class WorkerHandler(BaseHTTPRequestHandler):
    """Answers health checks, and completes every prompt with the server's port as its token."""

    def do_GET(self):
        if self.path == "/health":
            self._send_json({})
        elif self.path == "/v1/models":
            self._send_json({"data": [{"id": MODEL}]})
        else:
            self.send_error(404)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._send_json({"choices": [{"token_ids": [self.server.server_port]}]})

    def log_message(self, *_):
        pass

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def serve_worker():
    with ThreadingHTTPServer((HOST, 0), WorkerHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def publish_events(config):
    config.cache_config.prefix_caching_hash_algo = "sha256_cbor"
    # vLLM binds these to a free port of VLLM_HOST_IP.
    endpoints = {"endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
    config.kv_events_config = KVEventsConfig(
        enable_kv_cache_events=True, publisher="zmq", topic=config.instance_id, **endpoints
    )


def build_router_arguments(engines_by_port):
    urls = [f"http://{HOST}:{port}" for port in engines_by_port]
    arguments = ["--policy", "kv_aware", "--worker-urls", *urls]
    arguments += ["--kv-event-model", MODEL, "--kv-event-block-size", BLOCK_TOKENS]
    for url, engine in zip(urls, engines_by_port.values(), strict=True):
        publisher = engine.scheduler.get_kv_event_publisher_config()
        arguments += ["--kv-event-source", f"{url}={publisher.endpoint}"]
        arguments += ["--kv-event-replay-source", f"{url}={publisher.replay_endpoint}"]
        arguments += ["--kv-event-topic", f"{url}={publisher.topic}"]
    return arguments


def serve_prompt(engine, prompt):
    engine.generate(prompt)
    engine.run_until(lambda: not engine.scheduler.has_requests())


def count_removed_store_blocks(published):
    removals = [event for event in published if isinstance(event, BlockRemoved)]
    return sum(len(event.block_hashes) for event in removals if event.medium == MEDIUM_CPU)


def assert_router_accepts(metrics, published):
    def has_processed_events():
        counts = count_router_events(metrics)
        assert {status for _, status in counts} <= {"ok"}
        return counts.total() == len(published)

    metrics.wait_until(has_processed_events, "the KV events")


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_router_sends_a_prompt_to_the_engine_that_stored_it(
    start, address, folder, monkeypatch, transport
):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setattr(events, "SWEEP_EVERY_S", 0.02)
    listen = parse_address(address if transport == "unix" else f"tcp://{HOST}:0")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(StoreServer([listen], load_settings({"memory": "16MiB"})))
        store = stack.enter_context(kvferry.connect(server.addresses[0]))
        engines, published = {}, []
        for _ in range(2):
            # With 9 blocks, each prompt evicts the previous one from vLLM's own cache.
            engine = start(configure=publish_events, store=store.address, blocks=9, max_tokens=128)
            publisher = engine.scheduler.kv_event_publisher
            stack.callback(publisher.shutdown)
            call_before(publisher, "publish", lambda batch: published.extend(batch.events))
            engines[stack.enter_context(serve_worker())] = engine
        ports = sorted([*engines] * 4)
        prompts = [prompt_of(100, seed) for seed in range(len(ports))]
        for port, prompt in zip(ports, prompts, strict=True):
            serve_prompt(engines[port], prompt)

        arguments = build_router_arguments(engines)
        router, metrics = stack.enter_context(launch_router(arguments, folder))
        assert_router_accepts(metrics, published)
        assert [router.complete(prompt, model=MODEL).tokens[0] for prompt in prompts] == ports
        assert metrics.metric("vllm_router_kv_index_requests_total", result="hit") == len(prompts)

        store.clear()
        while count_removed_store_blocks(published) < PROMPT_BLOCKS * len(prompts):
            for engine in engines.values():
                serve_prompt(engine, prompt_of(5))
        assert_router_accepts(metrics, published)

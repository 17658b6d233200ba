"""Real vLLM servers and their router on loopback, for the length of a `with` block."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import HOST, free_port
from kvferry.bench.serving import stopping

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_TIMEOUT_S = 600
REQUEST_TIMEOUT_S = 240
LOG_TAIL_LINES = 60
IDLE_PERCENT, IDLE_TIMEOUT_S = 15, 30
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # Adds /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
    # Empty counts as unset. Without bytecode, every start compiles all of vLLM again.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONUNBUFFERED": "1",
}
FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", 4096),
    *("--kv-cache-memory-bytes", 512 * 2**20, "--gpu-memory-utilization", 0.1),
)
# A proxy named in the environment must not see loopback traffic.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Engine(NamedTuple):
    """How to start one server. `flags` come last, so they override the defaults."""

    kv_transfer_config: Mapping | None = None
    flags: Sequence = ()
    environment: Mapping[str, str] | None = None
    model: str = MODEL
    core: int | None = None  # the only one that it may use


class Completion(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    kv_transfer_params: dict | None
    first_reply_s: float  # The time to the first token, if the reply was streamed.
    total_s: float


class Chat(NamedTuple):
    prompt: list[int]  # as the chat template made it
    text: str
    tokens: list[int]
    logprobs: list[float]


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    log: Path

    def complete(self, prompt, *, max_tokens=1, stream=False, **fields):
        """Greedy. `fields` go into the request, such as `logprobs` and `kv_transfer_params`."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": stream, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True} | fields
        tokens, logprobs, parameters, arrivals = [], [], None, []
        start = time.perf_counter()
        with self._open("/v1/completions", body) as response:
            for reply in _events(response) if stream else [json.load(response)]:
                arrivals.append(time.perf_counter() - start)
                if "error" in reply:
                    raise self.failure(f"The completion failed: {reply['error']}")
                parameters = reply.get("kv_transfer_params") or parameters
                for choice in reply["choices"]:
                    tokens += choice.get("token_ids") or []
                    logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
        return Completion(tokens, logprobs, parameters, arrivals[0], arrivals[-1])

    def chat(self, messages, max_tokens):
        """Greedy, and streamed as chat clients have it."""
        body = {"messages": messages, "max_tokens": max_tokens, "stream": True, "temperature": 0}
        body |= {"logprobs": True, "return_token_ids": True}
        prompt, text, tokens, logprobs = [], "", [], []
        with self._open("/v1/chat/completions", body) as response:
            for reply in _events(response):
                if "error" in reply:
                    raise self.failure(f"The chat failed: {reply['error']}")
                prompt = reply.get("prompt_token_ids") or prompt
                for choice in reply["choices"]:
                    text += choice["delta"].get("content") or ""
                    tokens += choice.get("token_ids") or []
                    scored = (choice.get("logprobs") or {}).get("content") or []
                    logprobs += [each["logprob"] for each in scored]
        return Chat(prompt, text, tokens, logprobs)

    def get_samples(self, name):
        """Return the Prometheus samples called `name`."""
        with self._open("/metrics") as response:
            lines = response.read().decode().splitlines()
        text = "\n".join(line for line in lines if line.startswith((f"{name}{{", f"{name} ")))
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, so 0 if there are none."""
        expected = {(label, str(value)) for label, value in labels.items()}
        samples = self.get_samples(name)
        return sum(sample.value for sample in samples if expected <= sample.labels.items())

    def prompt_tokens(self, source):
        """`source` is local_compute, local_cache_hit or external_kv_transfer."""
        return int(self.metric("vllm:prompt_tokens_by_source_total", source=source))

    def reset_prefix_cache(self):
        """Empties vLLM's own cache, and not the connector's. Waits while a save holds blocks."""

        def reset():
            with self._open("/reset_prefix_cache", {}) as response:
                return json.load(response)["success"]

        self.wait_until(reset, "an empty prefix cache")

    def is_healthy(self):
        with suppress(OSError), _OPENER.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def wait_until(self, condition, what, timeout_s=60):
        """Returns the condition's first true value. Fails at once if the process ends."""
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            if self.process.poll() is not None:
                raise self.failure(f"Ended with status {self.process.returncode} before {what}.")
            if time.monotonic() > deadline:
                raise self.failure(f"Waited {timeout_s} s for {what}.")
            time.sleep(0.1)
        return value

    def failure(self, message):
        tail = self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return RuntimeError("\n".join([message, f"The end of {self.log}:", *tail]))

    def _open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            return _OPENER.open(request, timeout=REQUEST_TIMEOUT_S)
        except urllib.error.HTTPError as error:
            raise self.failure(f"{path}: {error.code} {error.read().decode()}") from error
        except OSError as error:
            raise self.failure(f"{path}: {error}") from error


def _events(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def unwind_on_signals():
    """The servers are in process groups of their own, so only unwinding stops them."""
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)


def wait_until_idle():
    """Workers spin for a while after their last step, which would slow the next turn."""
    deadline = time.monotonic() + IDLE_TIMEOUT_S
    while psutil.cpu_percent(interval=0.3) > IDLE_PERCENT:
        if time.monotonic() > deadline:
            raise SystemExit("The machine stays busy. Stop its other work, and run this again.")


def print_table(title, headings, rows):
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|---|{'---:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def milliseconds(seconds):
    return f"{seconds * 1e3:,.1f} ms"


def kvferry_config(**extra):
    return {
        "kv_connector": "KVFerryConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


@contextmanager
def vllm_servers(engines, log_folder):
    """Starts a mapping of names to `Engine`s at once, and yields the names to `Server`s."""
    with ExitStack() as stack:
        servers = {}
        for name, engine in engines.items():
            arguments = ["vllm.entrypoints.openai.api_server", "--model", engine.model, *FLAGS]
            if engine.kv_transfer_config:
                arguments += ["--kv-transfer-config", json.dumps(engine.kv_transfer_config)]
            log = Path(log_folder, f"{name}.log")
            servers[name] = stack.enter_context(
                launched([*arguments, *engine.flags], log, engine.environment, engine.core)
            )
        for server in servers.values():
            server.wait_until(server.is_healthy, "a start", START_TIMEOUT_S)
        yield servers


@contextmanager
def router(prefill, decode, log_folder):
    """`vllm-router` in front of two `Server`s, itself a `Server`."""
    arguments = "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
    with launch_router(arguments, log_folder) as (server, _):
        yield server


@contextmanager
def launch_router(arguments, log_directory):
    """Run `vllm-router` with `arguments`. Yields `Server`s for its API and for its metrics."""
    metrics_port = free_port()
    arguments = [
        *("vllm_router.launch_router", *arguments, "--worker-startup-check-interval", 1),
        *("--prometheus-host", HOST, "--prometheus-port", metrics_port),
    ]
    with launched(arguments, Path(log_directory, "router.log")) as server:
        server.wait_until(server.is_healthy, "a start")
        yield server, server._replace(url=f"http://{HOST}:{metrics_port}")


def count_router_events(router_metrics):
    """Return how many KV events `vllm-router` has received, by event type and status."""
    return Counter(
        {
            (sample.labels["event_type"], sample.labels["status"]): int(sample.value)
            for sample in router_metrics.get_samples("vllm_router_kv_events_total")
        }
    )


@contextmanager
def launched(arguments, log, environment=None, core=None):
    """Runs a module that takes --host and --port, and ends its whole process group afterwards."""
    port, command = free_port(), [sys.executable, "-m", *map(str, arguments)]
    if core is not None:
        command = ["env", "OMP_NUM_THREADS=1", "taskset", "--cpu-list", str(core), *command]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **ENVIRONMENT, **(environment or {})},
            start_new_session=True,
        )
    try:
        with stopping(process):
            yield Server(process, f"http://{HOST}:{port}", log)
    finally:
        # The engine and its workers outlive a server that was killed.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

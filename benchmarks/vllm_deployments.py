"""The deployments that `benchmarks.vllm_chat` runs, and what each of them must achieve."""

import json
import os
import sys
import uuid
from collections import Counter
from typing import NamedTuple

from benchmarks.processes import HOST, free_port
from benchmarks.vllm_contenders import PEERS, Nixl
from benchmarks.vllm_servers import (
    Engine,
    count_router_events,
    kvferry_config,
    launch_router,
    router,
)
from kvferry.telemetry.requests import OUTCOMES


class TurnResult(NamedTuple):
    """What the engines report about one turn of all the conversations."""

    request_count: int
    prompt_tokens: int
    keeps_own_cache: bool
    outcomes: list[Counter]  # kvferry's count of prompt tokens, for each engine
    external_tokens: list[int]  # vLLM's count of the tokens that connectors loaded, for each engine


def require(condition, message):
    if not condition:
        raise SystemExit(f"FAILED: {message}")


def get_outcomes(server, name="vllm:kvferry_prompt_tokens_total"):
    return +Counter({outcome: int(server.metric(name, outcome=outcome)) for outcome in OUTCOMES})


class Alone:
    """A prefill and a decode engine. kvferry hands prompts off, and its store is on this host."""

    prefill_engine_count = 1
    """How many of the two engines compute prompts. They come first."""

    def build_store_address(self, directory):
        return f"unix://{directory}/store.sock"

    def build_engines(self, store_address):
        engine = Engine(kvferry_config(store=store_address))
        return {"prefill": engine, "decode": engine}

    def start_router(self, stack, engines, log_directory):
        return stack.enter_context(router(*engines, log_directory))

    def check_turn(self, result):
        prefill, decode = result.outcomes
        require(
            prefill.total() == decode.total() == result.prompt_tokens,
            f"The outcomes do not add up to {result.prompt_tokens} prompt tokens.",
        )
        self.check_handoffs(result)

    def check_handoffs(self, result):
        decode = result.outcomes[1]
        reused_tokens = decode["engine"] + decode["peer"]
        expected_tokens = result.prompt_tokens - result.request_count
        require(
            reused_tokens == expected_tokens,
            f"The decode engine reused {reused_tokens} tokens, expected {expected_tokens}.",
        )
        require(
            result.external_tokens[1] == decode["peer"],
            f"vLLM counts {result.external_tokens[1]} tokens handed off, kvferry {decode['peer']}.",
        )

    def check_end(self, engines):
        require(not engines[1].metric("vllm:kvferry_failed_hand_offs_total"), "A hand-off failed.")


class BesideNixl(Alone):
    """Under `MultiConnector`, NIXL hands prompts off and kvferry provides only the store."""

    def build_engines(self, store_address):
        return {name: self._build_engine(store_address) for name in ("prefill", "decode")}

    def check_handoffs(self, result):
        decode = result.outcomes[1]
        require(not decode["peer"], f"kvferry handed off {decode['peer']} tokens, expected none.")
        # NIXL transfers all that the decode engine lacks, including each prompt's last token.
        transferred_tokens = result.external_tokens[1]
        minimum_tokens = result.request_count if result.keeps_own_cache else result.prompt_tokens
        require(
            transferred_tokens >= minimum_tokens,
            f"NIXL handed off {transferred_tokens} tokens, expected at least {minimum_tokens}.",
        )

    def check_end(self, engines):
        decode = engines[1]
        require(decode.metric("vllm:nixl_bytes_transferred_sum"), "NIXL transferred no bytes.")
        require(not decode.metric("vllm:nixl_num_failed_transfers_total"), "A transfer failed.")
        loaded_bytes = decode.metric("vllm:kvferry_copy_bytes_total", operation="load")
        require(not loaded_bytes, f"The decode engine loaded {loaded_bytes} bytes from the store.")

    def _build_engine(self, store_address):
        nixl = Nixl(stack=None, folder=None, store_bytes=None, tuned=False).engine()
        connectors = [nixl.kv_transfer_config, kvferry_config(store=store_address)]
        config = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"connectors": connectors},
        }
        search_path = filter(None, (os.environ.get("PYTHONPATH"), PEERS["PYTHONPATH"]))
        environment = nixl.environment | {"PYTHONPATH": os.pathsep.join(search_path)}
        return Engine(config, environment=environment)


class KVAwareRouting:
    """Two equal engines behind `vllm-router --policy kv_aware`, with a store over TCP."""

    prefill_engine_count = 2

    def __init__(self):
        self._router_metrics = None
        self._index_hits = 0

    def build_store_address(self, directory):
        return f"tcp://{HOST}:{free_port()}"

    def build_engines(self, store_address):
        return {name: self._build_engine(store_address) for name in ("first", "second")}

    def start_router(self, stack, engines, log_directory):
        arguments = ["--policy", "kv_aware", "--worker-urls", *(engine.url for engine in engines)]
        front, self._router_metrics = stack.enter_context(launch_router(arguments, log_directory))
        return front

    def check_turn(self, result):
        require(
            sum(outcomes.total() for outcomes in result.outcomes) == result.prompt_tokens,
            f"The outcomes do not add up to {result.prompt_tokens} prompt tokens.",
        )
        previous_hits = self._index_hits
        self._index_hits = self._router_metrics.metric(
            "vllm_router_kv_index_requests_total", result="hit"
        )
        new_hits = self._index_hits - previous_hits
        require(
            not result.keeps_own_cache or new_hits >= result.request_count,
            f"The router's index had {new_hits:.0f} hits, expected {result.request_count}.",
        )

    def check_end(self, engines):
        counts = count_router_events(self._router_metrics)
        print(f"The router's KV events: {dict(counts)}", file=sys.stderr)
        require({status for _, status in counts} == {"ok"}, "The router rejected KV events.")

    def _build_engine(self, store_address):
        # vLLM binds each endpoint to a free port of VLLM_HOST_IP, and the router discovers it.
        events = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": "tcp://*:0",
            "replay_endpoint": "tcp://*:0",
            "topic": uuid.uuid4().hex,
        }
        flags = ["--prefix-caching-hash-algo", "sha256_cbor"]
        flags += ["--kv-events-config", json.dumps(events)]
        flags += ["--enable-scale-out"]  # the router gets a chat's tokens from the render endpoint
        environment = {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}
        return Engine(kvferry_config(store=store_address), flags, environment)


DEPLOYMENTS = {"alone": Alone, "nixl": BesideNixl, "kv-aware": KVAwareRouting}

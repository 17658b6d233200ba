"""Chats through vllm-router, two engines and a store with a disk tier.

Exits with an error unless each reply is that of an engine with no connector, each turn reuses all
that it can, and the engines' metrics agree with the store's status, `top` and metrics.
"""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.processes import HOST, free_port
from benchmarks.vllm_deployments import DEPLOYMENTS, TurnResult, get_outcomes, require
from benchmarks.vllm_servers import (
    Engine,
    Server,
    milliseconds,
    print_table,
    unwind_on_signals,
    vllm_servers,
    wait_until_idle,
)
from kvferry.bench.serving import serve
from kvferry.demo.document import handbook

TOLERANCE = 2e-3  # in log-probability
BLOCK_TOKENS = 128  # the CPU backend's
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # layers, keys and values, heads, a head's size, float32
REPLY_TOKENS = 100
THINKING_S = 1  # between a reply and the next message
EXTERNAL = "external_kv_transfer"  # vLLM's label for the tokens that a connector loaded
TOPICS = "a storm", "a lighthouse", "the cook", "a lost sheep", "the harbour", "the fog"


class Turn(NamedTuple):
    name: str
    keeps_own_cache: bool = False  # otherwise, as if other traffic had pushed it out
    stop_signal: int | None = None  # for the store, before the turn
    has_store: bool = True


TURNS = (
    Turn("First"),
    Turn("With the engines' own caches", keeps_own_cache=True),
    Turn("Without them"),
    Turn("After a restart of the store", stop_signal=signal.SIGTERM),
    Turn("With the store killed", stop_signal=signal.SIGKILL, has_store=False),
    Turn("With the store back"),
)


class Store:
    """Its memory holds about one conversation, so the disk has to serve the rest."""

    def __init__(self, address, folder):
        self.address, self._folder = address, folder
        self._running, self.server = ExitStack(), None

    def start(self):
        http = f"{HOST}:{free_port()}"
        flags = "--listen", self.address, "--http", http, "--memory", "48MiB"
        disk = "--disk", f"{self._folder}/disk", "--disk-size", "2GiB"
        process = self._running.enter_context(serve(*flags, *disk)).process
        self.server = Server(process, f"http://{http}", Path(os.devnull))

    def stop(self, number=signal.SIGTERM):
        if self.server:
            self.server.process.send_signal(number)
            self.server.process.wait()
        self._running.close()
        self.server = None

    def ask(self, *command):
        command = [sys.executable, "-m", "kvferry", *command, self.address, "--json"]
        return json.loads(subprocess.check_output(command))


class Conversation:
    def __init__(self, number):
        about = f"You are guide number {number}. {handbook(routes=4 + number % 4)}"
        self.messages, self.chats = [{"role": "system", "content": about}], []
        self._topics = random.Random(number).sample(TOPICS, len(TOPICS))

    def go_on(self, front):
        question = f"Tell me a long story about {self._topics.pop()}."
        self.messages.append({"role": "user", "content": question})
        self.chats.append(front.chat(self.messages, REPLY_TOKENS))
        self.messages.append({"role": "assistant", "content": self.chats[-1].text})

    def reusable(self, turn):
        """The whole blocks of the latest prompt that `turn` computed: all, and its reply's."""
        earlier = self.chats[turn]
        pairs = zip(self.chats[-1].prompt, earlier.prompt + earlier.tokens[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        tokens, of_prompt = (n - n % BLOCK_TOKENS for n in (shared, len(earlier.prompt)))
        return tokens, tokens - of_prompt

    def largest_difference(self, plain):
        """The plain engine scores the same tokens, so a near tie cannot make the texts part."""
        scored, expected, differences = [], [], []
        for chat in reversed(self.chats):
            text = chat.prompt + chat.tokens
            if text != scored[: len(text)]:
                scored = text
                expected = plain.complete(text, echo=True, logprobs=0).logprobs
            differences.append(np.subtract(chat.logprobs, expected[len(chat.prompt) : len(text)]))
        return np.abs(np.concatenate(differences)).max()


def copied_tokens(server, operation):
    return server.metric("vllm:kvferry_copy_bytes_total", operation=operation) / TOKEN_BYTES


def check_store(store, expected):
    """Engines send a new store what it missed, so `expected` counts from the last one's end."""
    status, top = store.ask("status"), store.ask("top", "--interval", "0.1")
    views = {
        "status": status["requests"]["tokens"],
        "top": top["since_start"]["tokens"],
        "/metrics": get_outcomes(store.server, "kvferry_prompt_tokens_total"),
    }
    for name, tokens in views.items():
        require(+Counter(tokens) == expected, f"{name} has {tokens}, and the engines {expected}.")
    # The list of tilings is read too, but is far smaller than a token.
    read = sum(tier["read_bytes"] for tier in status["tiers"].values()) // TOKEN_BYTES
    require(read == expected["memory"] + expected["disk"], f"The store gave {read} tokens.")
    require(not status["leases"], "The store still has leases.")


def get_wait_seconds(engines):
    """Return the total time that requests have waited for lookups, and for loads."""
    names = "vllm:kvferry_lookup_seconds_sum", "vllm:kvferry_load_seconds_sum"
    return np.array([sum(engine.metric(name) for engine in engines) for name in names])


def run_turn(turn, conversations, front, engines):
    """Continue all `conversations` concurrently, and return what `engines` report about them."""
    if not turn.keeps_own_cache:
        for engine in engines:
            engine.reset_prefix_cache()
    initial_outcomes = {engine: get_outcomes(engine) for engine in engines}
    initial_tokens = {engine: engine.prompt_tokens(EXTERNAL) for engine in engines}
    with ThreadPoolExecutor(len(conversations)) as pool:
        list(pool.map(lambda conversation: conversation.go_on(front), conversations))
    time.sleep(THINKING_S)
    return TurnResult(
        len(conversations),
        sum(len(conversation.chats[-1].prompt) for conversation in conversations),
        turn.keeps_own_cache,
        [get_outcomes(engine) - initial_outcomes[engine] for engine in engines],
        [engine.prompt_tokens(EXTERNAL) - initial_tokens[engine] for engine in engines],
    )


def run_chats(conversations, deployment, front, engines, store):
    """Run and check each of `TURNS`, and return a table row for each."""
    prefill_count = deployment.prefill_engine_count
    reported = sum(map(get_outcomes, engines), Counter())
    stored_turn = None
    rows = []
    for index, turn in enumerate(TURNS):
        if turn.stop_signal:
            store.stop(turn.stop_signal)
            reported = Counter()
        if turn.has_store and not store.server:
            store.start()
        initial_wait_s = get_wait_seconds(engines[:prefill_count])
        result = run_turn(turn, conversations, front, engines)
        wait_s = (get_wait_seconds(engines[:prefill_count]) - initial_wait_s) / len(conversations)
        reported = sum(result.outcomes, reported)
        print(f"{turn.name}:", *map(dict, result.outcomes), file=sys.stderr)

        deployment.check_turn(result)
        reusable = of_replies = 0
        if turn.has_store and stored_turn is not None:
            reusable, of_replies = np.sum([each.reusable(stored_turn) for each in conversations], 0)
        prefill_outcomes = sum(result.outcomes[:prefill_count], Counter())
        hits = [prefill_outcomes[source] for source in ("engine", "memory", "disk")]
        require(sum(hits) == reusable, f"{sum(hits)} tokens were reused, and {reusable} could be.")
        if turn.has_store:
            check_store(store, reported)
            stored_turn = index
        handed_off = sum(result.external_tokens[prefill_count:])
        counts = result.prompt_tokens, *hits, of_replies, handed_off
        rows.append([turn.name, *(f"{count:,}" for count in counts), *map(milliseconds, wait_s)])
    return rows


def check_engines(deployment, engines):
    prefill_engines = engines[: deployment.prefill_engine_count]
    require(any(get_outcomes(engine)["disk"] for engine in engines), "The disk served no hit.")
    for engine in prefill_engines:
        outcomes = get_outcomes(engine)
        loaded = outcomes["memory"] + outcomes["disk"]
        require(copied_tokens(engine, "load") == loaded, "The bytes loaded are not those tokens'.")
        require(engine.prompt_tokens(EXTERNAL) == loaded, "vLLM counts otherwise.")
    for engine in engines:
        require(not engine.metric("vllm:kv_cache_usage_perc"), "An idle engine holds blocks.")
    deployment.check_end(engines)


def first_requests(plain, front, prefill):
    """New prompts of two blocks. The prefill engine meets each twice, and forgets it in between."""
    generator, times = random.Random(0), defaultdict(list)
    servers = {"No connector": plain, "A miss": prefill, "A hit": prefill, "A hand-off": front}
    for _ in range(4):
        prompt = [generator.randrange(100, 40_000) for _ in range(2 * BLOCK_TOKENS + 1)]
        for name, server in servers.items():
            wait_until_idle()
            if name == "A hit":
                prefill.reset_prefix_cache()
                wait_until_idle()
            times[name].append(server.complete(prompt, stream=True).first_reply_s)
    rows = [
        (name, milliseconds(first), milliseconds(statistics.median(later)))
        for name, (first, *later) in times.items()
    ]
    print_table("To the first token, after 257", ("Request", "First", "Later"), rows)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--deployment",
        choices=DEPLOYMENTS,
        default="alone",
        help=" ".join(f"{name}: {kind.__doc__}" for name, kind in DEPLOYMENTS.items()),
    )
    parser.add_argument("--conversations", type=int, choices=range(2, 9), default=4)
    parser.add_argument("--logs", help="an existing directory in which to keep the servers' logs")
    parser.add_argument(
        "--time-first-requests",
        action="store_true",
        help="also time a miss, a hit and a hand-off after the start, on an idle machine",
    )
    arguments = parser.parse_args()
    if arguments.time_first_requests and arguments.deployment == "kv-aware":
        parser.error("--time-first-requests times a hand-off, and --deployment kv-aware has none")
    return arguments


def main():
    arguments = parse_arguments()
    deployment = DEPLOYMENTS[arguments.deployment]()
    unwind_on_signals()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        logs = arguments.logs or directory
        store = Store(deployment.build_store_address(directory), directory)
        stack.callback(store.stop)
        store.start()
        configs = {"plain": Engine()} | deployment.build_engines(store.address)
        plain, *engines = stack.enter_context(vllm_servers(configs, logs)).values()
        front = deployment.start_router(stack, engines, logs)
        if arguments.time_first_requests:
            first_requests(plain, front, engines[0])
            time.sleep(THINKING_S)
        conversations = [Conversation(index) for index in range(arguments.conversations)]
        rows = run_chats(conversations, deployment, front, engines, store)
        headings = "Turn", "Prompt tokens", "Engine", "Memory", "Disk", "From replies"
        print_table("Tokens reused", (*headings, "Handed off", "Lookup", "Load"), rows)
        check_engines(deployment, engines)
        difference = max(each.largest_difference(plain) for each in conversations)
        print(f"\nThe largest difference in log-probability is {difference:.1e}.")
        require(difference < TOLERANCE, "The replies are not those of the plain engine.")


if __name__ == "__main__":
    main()

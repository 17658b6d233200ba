"""Times kvferry's connector beside its peers inside real vLLM servers, and prints Markdown tables.

Contenders take turns on the same fresh prompts, and must answer as vLLM does with no connector.
"""

import argparse
import math
import os
import random
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.compare import NIXL_TCP
from benchmarks.vllm_contenders import KVFerry, LMCache, Nixl, Plain
from benchmarks.vllm_servers import (
    milliseconds,
    print_table,
    unwind_on_signals,
    vllm_servers,
    wait_until_idle,
)
from benchmarks.vllm_step import step_times

SEEN, NEW, BLOCK_TOKENS, TOKEN_BYTES = 2048, 16, 128, 46_080
PROMPT_BYTES = (SEEN + NEW) // BLOCK_TOKENS * BLOCK_TOKENS * TOKEN_BYTES
VOCABULARY = range(100, 49_152)
ANSWER = {"max_tokens": 4, "stream": True, "logprobs": 0}
LOGPROB_TOLERANCE = 1e-2
# Computing a prefix takes far longer than reusing it, so each is reused with several endings.
ENDINGS = 3
# The second request of a turn runs beside the first one's save.
MISSES_PER_TURN = 2

PLAIN, OURS = "vLLM", "kvferry"
STORES = {
    OURS: KVFerry,
    "LMCache": partial(LMCache, mode="auto"),
    "LMCache-engine-driven": partial(LMCache, mode="engine_driven"),
}
HAND_OFFS = {
    OURS: KVFerry,
    "NIXL": partial(Nixl, tuned=True),
    "NIXL-stock": partial(Nixl, tuned=False),
    # These need the progress thread, since the prefill side has to send the bytes.
    "NIXL-no-cma": partial(Nixl, tuned=False, ucx={"UCX_TLS": "^cma"}),
    "NIXL-tcp": partial(Nixl, tuned=False, ucx=NIXL_TCP),
}


class Contender(NamedTuple):
    connector: Plain
    servers: list

    def cpu_seconds(self):
        roots = [*self.connector.daemons, *(server.process for server in self.servers)]
        parents = [psutil.Process(root.pid) for root in roots]
        tree = [p for parent in parents for p in (parent, *parent.children(recursive=True))]
        return sum(sum(process.cpu_times()[:4]) for process in tree)

    def signal_spinners(self, number):
        for server in self.servers if self.connector.spins else ():
            os.killpg(server.process.pid, number)


@contextmanager
def started(kinds, roles, prompts, logs, *, is_apart=False):
    """The plain server comes first, then a server in each role for each kind of connector."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        connectors = {
            name: kind(stack, folder, (prompts + 2) * PROMPT_BYTES)
            for name, kind in ({PLAIN: Plain} | kinds).items()
        }
        labels = {name: [f"{name}-{role}" for role in roles] for name in kinds} | {PLAIN: [PLAIN]}
        engines = {label: connectors[name].engine() for name in labels for label in labels[name]}
        if is_apart:
            first, *_, last = sorted(os.sched_getaffinity(0))
            engines = {
                label: engine._replace(core=first if label.endswith("prefill") else last)
                for label, engine in engines.items()
            }
        servers = stack.enter_context(vllm_servers(engines, logs or folder))
        contenders = {
            name: Contender(connector, [servers[label] for label in labels[name]])
            for name, connector in connectors.items()
        }
        for contender in contenders.values():
            contender.signal_spinners(signal.SIGSTOP)
            stack.callback(contender.signal_spinners, signal.SIGCONT)
        yield contenders


def fresh(count):
    return random.choices(VOCABULARY, k=count)


def turns(contenders, number):
    """Every other round runs backwards. Servers that spin are paused outside their own turn."""
    for name, contender in list(contenders.items())[:: -1 if number % 2 else 1]:
        wait_until_idle()
        contender.signal_spinners(signal.SIGCONT)
        yield name, contender
        contender.signal_spinners(signal.SIGSTOP)


def counted(rounds):
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        yield number


def answer(server, prompt, source, tokens, **fields):
    """Fails unless vLLM's own counters say that at least `tokens` came from `source`."""
    before = server.prompt_tokens(source)
    completion = server.complete(prompt, **ANSWER, **fields)
    if (found := server.prompt_tokens(source) - before) < tokens:
        raise server.failure(f"{found} tokens came from {source}, not {tokens}.")
    return completion


def check_agreement(completions):
    expected = completions[PLAIN]
    for name, found in completions.items():
        close = partial(math.isclose, abs_tol=LOGPROB_TOLERANCE)
        if found.tokens != expected.tokens or not all(
            map(close, found.logprobs, expected.logprobs)
        ):
            raise SystemExit(f"{name} answered {found}, and {PLAIN} {expected}.")


def wake(server):
    """An idle vLLM waits for its worker in another way than a busy one. This fills no block."""
    server.complete(fresh(BLOCK_TOKENS // 2), **ANSWER)


def hit(contender, prompt):
    connector, (server,) = contender
    if connector.hit_source != Plain.hit_source:
        server.reset_prefix_cache()
    wake(server)
    completion = answer(server, prompt, connector.hit_source, SEEN)
    return completion, {"first token": completion.first_reply_s}


def hand_off(contender, prompt):
    connector, (prefill, decode) = contender
    decode.reset_prefix_cache()
    wake(decode)
    before = connector.transfers(decode)
    ticket = prefill.complete(prompt, kv_transfer_params={"do_remote_decode": True})
    completion = answer(
        decode, prompt, connector.hit_source, SEEN, kv_transfer_params=ticket.kv_transfer_params
    )
    decode.wait_until(lambda: connector.transfers(decode) != before, "a report of the hand-off")
    _, seconds, size = (b - a for a, b in zip(before, connector.transfers(decode), strict=True))
    return completion, {"first token": completion.first_reply_s, "transfer": seconds, "bytes": size}


def measure_reuse(contenders, rounds, request):
    """For each contender, the median of each figure that `request` gives."""
    samples = defaultdict(lambda: defaultdict(list))
    for number in counted(rounds):
        prefix = fresh(SEEN)
        for _, (connector, servers) in turns(contenders, number):
            servers[0].complete(prefix + fresh(NEW))
            connector.wait_for_saves((number + 1) * PROMPT_BYTES)
        # The very first request pays for handshakes and compilation, and is not counted.
        for ending in range(0 if number else -1, ENDINGS):
            prompt, completions = prefix + fresh(NEW), {}
            for name, contender in turns(contenders, number * ENDINGS + ending):
                completions[name], figures = (hit if name == PLAIN else request)(contender, prompt)
                for figure, value in figures.items() if ending >= 0 else ():
                    samples[name][figure].append(value)
            check_agreement(completions)
    return {
        name: {figure: statistics.median(values) for figure, values in samples[name].items()}
        for name in contenders
    }


def our_share(values, name):
    return f"{values[OURS] / values[name]:.2f}" if OURS in values and name != OURS else ""


def store_hits(kinds, rounds, logs):
    with started(kinds, ["both"], rounds, logs) as contenders:
        medians = measure_reuse(contenders, rounds, hit)
    floor = medians.pop(PLAIN)["first token"]
    added = {name: figures["first token"] - floor for name, figures in medians.items()}
    rows = [[f"{PLAIN}'s own cache: the floor", milliseconds(floor), "", "", ""]]
    for name, seconds in added.items():
        cells = milliseconds(floor + seconds), f"{1 + seconds / floor:.2f}x", milliseconds(seconds)
        rows.append([name, *cells, our_share(added, name)])
    print_table(
        "A hit. Targets: within 1.25x of the floor, adding at most 0.25 of what LMCache adds.",
        ["From", "First token", "Against the floor", "Added", "kvferry's share of that"],
        rows,
    )


def hand_offs(kinds, rounds, logs, *, is_apart=False):
    with started(kinds, ["prefill", "decode"], rounds, logs, is_apart=is_apart) as contenders:
        medians = measure_reuse(contenders, rounds, hand_off)
    rows = [[f"{PLAIN}'s own cache", "", "", "", milliseconds(medians.pop(PLAIN)["first token"])]]
    transfers = {name: figures["transfer"] for name, figures in medians.items()}
    for name, figures in medians.items():
        moved = f"{figures['bytes'] / 2**20:.1f} MiB", milliseconds(transfers[name])
        rows.append(
            [name, *moved, our_share(transfers, name), milliseconds(figures["first token"])]
        )
    print_table(
        "A hand-off. Target: at most 0.5 of NIXL's transfer time.",
        ["By", "Moved", "Transfer", "kvferry's share of that", "Decode's first token"],
        rows,
    )


def paired_change(values, baseline):
    """The mean change from round to matching round, and two standard errors."""
    changes = [math.log(value / base) for value, base in zip(values, baseline, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes)) if changes[1:] else math.inf
    return f"{math.expm1(statistics.mean(changes)):+.1%} ± {2 * error:.1%}"


def measure_misses(contenders, rounds):
    """For each contender, the wall and CPU seconds a request in each round, and the share saved."""
    wall, cpu, saved = defaultdict(list), defaultdict(list), {}
    for _, (server,) in contenders.values():
        wake(server)
    for number in counted(rounds):
        prompts = [fresh(SEEN + NEW) for _ in range(MISSES_PER_TURN)]
        total_bytes = (number + 1) * len(prompts) * PROMPT_BYTES
        # CPU time spans the whole round, so that late saves and idle polling count too.
        before = {name: contender.cpu_seconds() for name, contender in contenders.items()}
        answers = {}
        for name, (connector, (server,)) in turns(contenders, number):
            answers[name] = [answer(server, p, "local_compute", len(p)) for p in prompts]
            wall[name].append(statistics.mean(found.total_s for found in answers[name]))
            if (used_bytes := connector.wait_for_saves(total_bytes)) is not None:
                saved[name] = used_bytes / total_bytes
        for name, contender in contenders.items():
            cpu[name].append((contender.cpu_seconds() - before[name]) / len(prompts))
        for completions in zip(*answers.values(), strict=True):
            check_agreement(dict(zip(answers, completions, strict=True)))
    return wall, cpu, saved


def misses(kinds, rounds, logs):
    with started(kinds, ["both"], rounds * MISSES_PER_TURN, logs) as contenders:
        wall, cpu, saved = measure_misses(contenders, rounds)

    def cells(seconds, name):
        change = "" if name == PLAIN else paired_change(seconds[name], seconds[PLAIN])
        return f"{statistics.median(seconds[name]):.2f} s", change

    print_table(
        "Traffic that never hits. Targets: under 2% slower, at least 95% saved.",
        ["With", "A request", "Change", "CPU time", "Change", "Saved"],
        [
            [
                name,
                *cells(wall, name),
                *cells(cpu, name),
                f"{saved[name]:.1%}" if name in saved else "",
            ]
            for name in wall
        ],
    )


def idle_steps(*_):
    print_table(
        "The connector's time in a step with nothing to do. Target: 0.2 ms in the scheduler.",
        ["Requests", "Scheduler", "Worker"],
        [
            [f"{count:,}", *(f"{statistics.median(side) * 1e3:.3f} ms" for side in sides)]
            for count, sides in step_times([1, 256, 1024])
        ],
    )


class Section(NamedTuple):
    run: object
    kinds: dict
    contenders: tuple
    rounds: int


SECTIONS = {
    "hit": Section(store_hits, STORES, (OURS, "LMCache"), 4),
    "hand-off": Section(hand_offs, HAND_OFFS, (OURS, "NIXL"), 4),
    "hand-off-apart": Section(partial(hand_offs, is_apart=True), HAND_OFFS, (OURS, "NIXL"), 4),
    "miss": Section(misses, {OURS: KVFerry}, (OURS,), 10),
    "step": Section(idle_steps, {OURS: KVFerry}, (OURS,), 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--contenders", nargs="+", choices=list(STORES | HAND_OFFS))
    parser.add_argument("--rounds", type=int, help="default: 4, and 10 for miss")
    parser.add_argument("--logs", help="an existing folder in which to keep the servers' logs")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    unwind_on_signals()
    for section in map(SECTIONS.get, arguments.sections or SECTIONS):
        names = arguments.contenders or section.contenders
        if kinds := {name: section.kinds[name] for name in names if name in section.kinds}:
            section.run(kinds, arguments.rounds or section.rounds, arguments.logs)


if __name__ == "__main__":
    main()

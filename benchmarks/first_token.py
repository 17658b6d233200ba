"""Time to first token in transformers: cold, from a store in another process, and the floor."""

import argparse
import copy
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

from kvferry.bench.serving import serve
from kvferry.engines.transformers import PrefixCache

OPTIONS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


def timed(generate, prompt, **extra):
    """The whole call counts, so a hit also pays for saving its new tokens."""
    start = time.perf_counter()
    output = generate(prompt, attention_mask=torch.ones_like(prompt), **OPTIONS, **extra)
    return time.perf_counter() - start, output.logits[0]


def measure(model, cache, seen, new, rounds):
    times, worst = {"cold": [], "miss": [], "store": [], "floor": []}, 0.0
    for _ in range(rounds):
        prompt = torch.randint(3, model.config.vocab_size, (1, seen + new))
        seconds, cold_logits = timed(model.generate, prompt)
        times["cold"].append(seconds)
        times["miss"].append(timed(cache.generate, prompt)[0])
        cache.store.clear()
        in_hand = cache.generate(prompt[:, :seen], **OPTIONS).cache
        seconds, logits = timed(cache.generate, prompt)
        if cache.last.reused_tokens != seen:
            raise SystemExit(f"Reused {cache.last.reused_tokens} tokens, not {seen}.")
        times["store"].append(seconds)
        times["floor"].append(timed(model.generate, prompt, cache=copy.deepcopy(in_hand))[0])
        worst = max(worst, (logits - cold_logits).abs().max().item())
    return {name: statistics.median(values) for name, values in times.items()}, worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seen", type=int, nargs="+", default=[100, 2048, 6000])
    parser.add_argument("--new", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    print("| Tokens seen | Cold | Miss | From the store | Floor | Sooner by | Logit difference |")
    print("|---:|---:|---:|---:|---:|---:|---:|")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--listen", f"unix://{folder}/store.sock", "--memory", "1GiB") as server,
        PrefixCache(model, server.addresses[0]) as cache,
    ):
        for seen in arguments.seen:
            medians, worst = measure(model, cache, seen, arguments.new, arguments.rounds)
            cells = " | ".join(f"{seconds:.3f} s" for seconds in medians.values())
            ratio = medians["cold"] / medians["store"]
            print(f"| {seen:,} | {cells} | {ratio:.1f}x | {worst:.0e} |", flush=True)


if __name__ == "__main__":
    main()

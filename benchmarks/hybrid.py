"""Time to first token for each way to resume a model whose layers are half windowed."""

import argparse
import statistics
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvferry
from benchmarks.first_token import timed
from kvferry.bench.serving import serve
from kvferry.engines.transformers import PrefixCache

WINDOW, VOCABULARY, NEW = 128, 32_000, 16
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}


def build(layers, tokens):
    config = AutoConfig.for_model(
        "gemma3_text",
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        layer_types=["sliding_attention", "full_attention"] * (layers // 2),
        sliding_window=WINDOW,
        max_position_embeddings=2 * tokens,
        **SIZES,
    )
    return AutoModelForCausalLM.from_config(config).eval()


def fresh(tokens):
    return torch.randint(3, VOCABULARY, (1, tokens))


def measure(model, exact, bounded, tokens, shared):
    """For each way: its seconds, the tokens that it computed, and its largest logit error."""
    document, ways = fresh(tokens), {}
    for cache in exact, bounded:
        cache.store.clear()
        cache.generate(document, max_new_tokens=1)
    # The first question leaves a snapshot where it branches off, and the second finds it.
    for name, cache in {
        "Replay": exact,
        "Snapshot": exact,
        "Bounded replay": bounded,
    }.items():
        prompt = torch.cat([document[:, :shared], fresh(NEW)], dim=1)
        cold_s, cold_logits = timed(model.generate, prompt)
        ways["Cold"] = cold_s, prompt.shape[1], 0.0
        seconds, logits = timed(cache.generate, prompt)
        computed = cache.last.prompt_tokens - cache.last.reused_tokens
        ways[name] = seconds, computed, (logits - cold_logits).abs().max().item()
    return ways


def stored_share(cache, layers, tokens):
    cache.store.clear()
    cache.generate(fresh(tokens), max_new_tokens=1)
    every_layer = tokens * layers * 2 * SIZES["num_key_value_heads"] * SIZES["head_dim"] * 4
    return cache.store.status()["tiers"]["memory"]["used_bytes"] / every_layer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 12])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--shared", type=int, default=3008)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print("| Layers | Stored | Way | First token | Tokens computed | Logit difference |")
    print("|---:|---:|---|---:|---:|---:|")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--listen", f"unix://{folder}/store.sock", "--memory", "2GiB") as server,
        kvferry.connect(server.addresses[0], namespace="exact") as exact_store,
        kvferry.connect(server.addresses[0], namespace="bounded") as bounded_store,
    ):
        for layers in arguments.layers:
            model = build(layers, arguments.tokens)
            exact = PrefixCache(model, exact_store)
            bounded = PrefixCache(model, bounded_store, replay="bounded")
            bounded_store.clear()
            start = f"| {layers} | {stored_share(exact, layers, arguments.tokens):.1%} "
            rounds = [
                measure(model, exact, bounded, arguments.tokens, arguments.shared)
                for _ in range(arguments.rounds)
            ]
            for way in rounds[0]:
                seconds, computed, errors = zip(*(each[way] for each in rounds), strict=True)
                cells = (
                    f"{statistics.median(seconds):.3f} s | {max(computed):,} | {max(errors):.0e}"
                )
                print(f"{start}| {way} | {cells} |", flush=True)
                start = "| | "


if __name__ == "__main__":
    main()

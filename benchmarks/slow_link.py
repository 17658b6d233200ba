"""Times a store's get of real bfloat16 KV over a slowed link, with and without compression.

It moves into a network namespace of its own, so it needs root or user namespaces, and iproute2.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import kvferry
from kvferry.bench.harness import median_seconds
from kvferry.bench.serving import serve
from kvferry.demo.models import load_model
from kvferry.kv.spans import total_bytes
from kvferry.memory.rows import as_rows
from kvferry.transfer.links import packing

MODEL, TOKENS, BLOCK_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 16
GBITS = 1, 2.5, 5, 10


def real_kv():
    """A row for each block, as the store holds it. The text is this project's manual."""
    from transformers import AutoTokenizer

    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    ids = AutoTokenizer.from_pretrained(MODEL)(text[: 8 * TOKENS], return_tensors="pt").input_ids
    with torch.no_grad():
        past = load_model(MODEL)(ids[:, :TOKENS], use_cache=True, logits_to_keep=1)[1]
    kv = torch.cat([side for layer in past.layers for side in (layer.keys, layer.values)])
    return kv.bfloat16().unflatten(2, (-1, BLOCK_TOKENS)).movedim(2, 0).contiguous()


def measure(rows):
    sizes, keys, target = [], list(map(str, range(len(rows)))), torch.empty_like(rows)
    packing.send(as_rows(rows, len(rows)).spans, lambda spans: sizes.append(total_bytes(spans)))
    print(f"{rows.nbytes / 1e6:.0f} MB compress {rows.nbytes / sum(sizes):.2f} to 1.\n")
    print("| Link | Never | Always | As it chooses |\n|---|---:|---:|---:|")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with serve("--listen", "tcp://127.0.0.1:0", "--memory", "256MiB") as server:
        with kvferry.connect(server.addresses[0]) as store:
            store.put(keys, rows)
        for gbits in GBITS:
            shape = f"tc qdisc replace dev lo root tbf rate {gbits}gbit burst 512kb latency 20ms"
            subprocess.run(shape.split(), check=True)
            rates = []
            for choice in (lambda *_: False), (lambda *_: True), packing.Pace.should_pack:
                with (
                    mock.patch.object(packing.Pace, "should_pack", choice),
                    kvferry.connect(server.addresses[0]) as store,
                ):
                    seconds = median_seconds(
                        lambda: store.get(keys, into=target), 3, before_last=target.zero_
                    )
                assert torch.equal(rows, target)
                rates.append(f"{rows.nbytes / seconds / 1e6:,.0f}")
            print(f"| {gbits:g} Gbit/s | {' | '.join(rates)} |")


def main():
    if len(sys.argv) > 1:
        measure(torch.load(sys.argv[1], weights_only=True))
        return
    with tempfile.NamedTemporaryFile() as file:
        torch.save(real_kv(), file.name)
        inside = [sys.executable, "-m", "benchmarks.slow_link", file.name]
        subprocess.run(["unshare", "--map-root-user", "--net", *inside], check=True)


if __name__ == "__main__":
    main()

import itertools
import json
from collections import OrderedDict

import numpy as np
import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.simulation.policies import optimal_hits, store_hits
from tests.support.models import tiny_hybrid, tiny_model
from tests.support.workloads import workload

LINES = [
    '{"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 1, "input_length": 1024, "hash_ids": [7, 8]}',
    '{"timestamp": 2, "input_length": 1972, "hash_ids": [0, 1, 3, 4]}',
]


def simulate(folder, text, *flags):
    (folder / "trace.jsonl").write_bytes(text.encode())
    return CliRunner().invoke(app, ["simulate", str(folder / "trace.jsonl"), *flags])


@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", "\n".join(reversed(LINES))],
)
def test_the_rates_of_a_trace_worked_by_hand(folder, text):
    report = json.loads(simulate(folder, text, "--capacity-tokens", "1536", "--json").stdout)
    rates = [report[f"{policy}token_hit_rate"] for policy in ("", "lru_", "optimal_")]
    assert rates == [512 / 4096, 512 / 4096, 1024 / 4096]


def test_a_hash_id_hits_only_after_the_same_prefix(folder):
    prompts = [[0, 5, 5], [1, 6, 7], [1, 5, 5], [5, 5, 5], [1, 5, 7]]
    lines = [json.dumps({"input_length": 3 * 512, "hash_ids": hash_ids}) for hash_ids in prompts]
    result = simulate(folder, "\n".join(lines), "--capacity-tokens", "100000", "--json")
    report = json.loads(result.stdout)
    rates = [report[f"{policy}token_hit_rate"] for policy in ("", "lru_", "optimal_")]
    assert rates == [(1 + 2) / 15] * 3


def test_lru_is_that_of_a_naive_model():
    prompts, held, hits = workload("sudden_shifts", 1200), OrderedDict(), 0
    for prompt in prompts:
        hits += len(list(itertools.takewhile(held.__contains__, prompt)))
        for block in prompt[::-1]:
            held[block] = held.pop(block, True)
        while len(held) > 500:
            held.popitem(last=False)
    assert store_hits(prompts, 500, learns=False) == hits


def test_the_optimum_is_the_best_of_every_way_to_evict():
    def best(prompts, held, capacity):
        if not prompts:
            return 0
        hits = len(list(itertools.takewhile(held.__contains__, prompts[0])))
        blocks = held | set(prompts[0])
        kept = itertools.combinations(blocks, min(capacity, len(blocks)))
        return hits + max(best(prompts[1:], set(each), capacity) for each in kept)

    random, chains = np.random.default_rng(0), [[0, 1], [0, 2], [3], [3, 4], [5]]
    for capacity in [1, 2, 3] * 4:
        prompts = [chains[at] for at in random.integers(len(chains), size=6)]
        assert optimal_hits([*map(np.array, prompts)], capacity) == best(prompts, set(), capacity)


@pytest.mark.parametrize(
    ("build", "token_bytes"), [(tiny_model, 768), (lambda: tiny_hybrid("gemma2"), 512)]
)
def test_capacity_in_bytes_for_a_model(folder, build, token_bytes):
    build().save_pretrained(folder / "model")
    flags = "--model", str(folder / "model"), "--capacity", "3 MiB", "--policy", "LRU", "--json"
    report = json.loads(simulate(folder, "\n".join(LINES), *flags).stdout)
    assert (report["capacity_tokens"], report["token_hit_rate"]) == (3 * 2**20 // token_bytes, 0.25)


@pytest.mark.parametrize(
    ("model_type", "fields", "layer_element_counts"),
    [
        ("deepseek_v32", {}, [512 + 64 + 128] * 2),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}, [512 + 64 + 128, 512 + 64]),
        ("mimo_v2_flash", {"layer_types": ["full_attention"] * 2}, [4 * (192 + 128)] * 2),
        (
            "qwen4_text",
            {"layer_types": ["indexed_attention"] * 2, "num_key_value_heads": 2, "head_dim": 32},
            [2 * 2 * 32 + 256 // 4] * 2,
        ),
        ("falcon", {}, [2 * 64] * 2),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 8}, [8 * 2 * 64] * 2),
    ],
)
def test_token_bytes_count_indexer_keys_value_size_and_kv_heads(
    folder, model_type, fields, layer_element_counts
):
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, dtype="bfloat16", **fields)
    config.save_pretrained(folder / "model")
    flags = "--model", str(folder / "model"), "--capacity-tokens", "1", "--json"
    report = json.loads(simulate(folder, LINES[0], *flags).stdout)
    assert report["capacity_bytes"] == 2 * sum(layer_element_counts)


def test_a_table_and_a_plot_over_the_default_capacities(folder):
    result = simulate(
        folder, "\n".join(LINES), "--plot", str(folder / "rates.svg"), "--token-bytes", "1024"
    )
    assert result.stdout.split()[-6:] == ["2,560", "2.5", "MiB", "25.00%", "25.00%", "25.00%"]
    assert "Optimum" in (folder / "rates.svg").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "is not a request"),
        ("[" * 100_000, "is not a request"),
        ('{"input_length": -1, "hash_ids": []}', "input_length"),
        ('{"input_length": 600}', "hash_ids"),
        ('{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--block-tokens"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(folder, line, cause):
    error = str(simulate(folder, "\n".join([LINES[0], "", line])).exception)
    assert (error.startswith("Line 3 of"), cause in error) == (True, True)


def test_other_mistakes_name_the_fix(folder):
    assert "no request" in str(simulate(folder, "\n").exception)
    assert "--model" in str(simulate(folder, LINES[0], "--capacity", "1GiB").exception)
    assert "Cannot read" in str(CliRunner().invoke(app, ["simulate", str(folder)]).exception)


@pytest.mark.parametrize("name", ["absent/rates.png", "rates"])
def test_a_plot_that_cannot_be_written_is_refused_before_the_work(folder, name):
    result = simulate(folder, "\n".join(LINES), "--plot", str(folder / name))
    assert "Name a .png" in str(result.exception)
    assert not result.output

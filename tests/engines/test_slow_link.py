"""A store behind a link that is slower than the model."""

import pytest
import torch

from kvferry.engines.transformers import PrefixCache
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.support.agents import LOOPBACK
from tests.support.models import left_pad, prompt, reused_exactly, run, tiny_model
from tests.support.relay import Relay


@pytest.fixture
def link():
    with (
        StoreServer([parse_address(LOOPBACK)], load_settings({"memory": "16MiB"})) as server,
        Relay(server.addresses[0]) as relay,
    ):
        yield relay


@pytest.mark.slow
def test_it_computes_while_that_is_faster(link):
    ids, mask = left_pad([prompt(100), prompt(90, seed=1)])
    with PrefixCache(tiny_model(), link.address) as cache:
        run(cache, ids, attention_mask=mask)
        link.bytes_per_s = 200_000
        reused = [reused_exactly(cache, ids, attention_mask=mask) for _ in range(4)]
        assert reused == [188, 188, 188, 0]
        assert [record.tokens for record in cache.last.records] == [
            {"slow_link": 99, "tail": 1},
            {"slow_link": 89, "tail": 1},
        ]
        link.bytes_per_s = None
        reused = [reused_exactly(cache, ids, attention_mask=mask) for _ in range(15)]
        assert reused == [0] * 14 + [188]


def test_timing_the_prefill_keeps_the_callers_processors(link):
    def only_seven(_, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) != 7, -1e9)

    with PrefixCache(tiny_model(), link.address) as cache:
        output = run(cache, prompt(40), logits_processor=[only_seven], num_beams=2)
    assert output.sequences[0, 40:].tolist() == [7] * 4

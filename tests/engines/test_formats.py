"""A model's entries keep their released keys and bytes. See tests/formats/README.md.

Keys cover every attribute of a model, and its tensors' bytes. So that neither depends on the
installed transformers or on the CPU, the model is defined here and computes only small integers.
"""

import pytest
import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvferry.engines.transformers import PrefixCache
from tests.formats.pinned import expect_pinned_entries, set_package_version


class FixedConfig(PreTrainedConfig):
    def to_dict(self):
        return {"num_hidden_layers": 2, "use_cache": True}


class FixedLayer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.weight = nn.Parameter(torch.arange(8.0).reshape(2, 1, 4))

    def forward(self, input_ids, cache):
        keys = input_ids[:, None, :, None] * self.weight + self.index
        cache.update(keys, keys + 1000, self.index)


class FixedModel(PreTrainedModel, GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([FixedLayer(0), FixedLayer(1)])

    def get_input_embeddings(self):
        return None

    def forward(self, input_ids, cache, position_ids=None, **_):
        for layer in self.layers:
            layer(input_ids, cache)
        logits = nn.functional.one_hot(input_ids, 64).float()
        return CausalLMOutputWithPast(logits=logits, cache=cache)


@pytest.mark.parametrize(
    ("name", "layer_type", "options"),
    [
        ("full attention", "full_attention", {}),
        ("salted", "full_attention", {"salt": "tenant"}),
        ("sliding window", "sliding_attention", {}),
    ],
)
def test_saved_entries_match_pinned_ones(store, monkeypatch, name, layer_type, options):
    set_package_version(monkeypatch, "transformers", "5.27.99")
    config = FixedConfig(
        num_hidden_layers=2, layer_types=[layer_type, "full_attention"], sliding_window=24
    )
    with (
        expect_pinned_entries("transformers", name, store),
        PrefixCache(FixedModel(config).eval(), store, **options) as cache,
    ):
        cache.generate(torch.arange(3, 43)[None], max_new_tokens=1)

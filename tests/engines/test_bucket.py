"""Reuse from object storage, judged by logits."""

import pytest

from kvferry.engines.transformers import PrefixCache
from tests.support.models import joined, logit_gap, prompt, reused_exactly, run, tiny_model

pytestmark = pytest.mark.slow


def test_a_prefix_outlives_every_store(bucket, folder, monkeypatch):
    model, ids = tiny_model(), joined(prompt(96), prompt(20, seed=1))
    with bucket.store(folder / "lost") as store, PrefixCache(model, store) as cache:
        run(cache, prompt(96), 1)
    with bucket.store() as store, PrefixCache(model, store) as cache:
        assert reused_exactly(cache, ids) == 96
        assert cache.last.records[0].tokens["bucket"] == 96
    # The control: with zeros in place of what the bucket sent, the logits differ.
    monkeypatch.setattr("kvferry.store.lower.pieces.copy_staged", lambda *_: None)
    with bucket.store() as store, PrefixCache(model, store) as cache:
        assert logit_gap(run(cache, ids), run(model, ids)) > 1e-2
        store.clear()

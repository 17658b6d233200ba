"""Wherever vLLM turns off its own prefix reuse for correctness, the connector does too."""

import re
from collections import Counter
from pathlib import Path

import pytest
import vllm
from vllm.config import PoolerConfig

from kvferry.engines.vllm.prefix_reuse import find_reason_against_reuse
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import Worker

PROMPT = prompt_of(100)
# The assignments that turn prefix caching off, by file, for which `prefix_reuse.py` has a rule.
REVIEWED_ASSIGNMENT_COUNTS = Counter(
    {
        "config/vllm.py": 2,  # no KV cache
        "engine/arg_utils.py": 1,  # with chunked prefill
        "model_executor/layers/attention/attention.py": 1,  # batch invariance
        "model_executor/layers/attention/mla_attention.py": 1,
        "model_executor/models/config.py": 5,  # R-SWA twice; the others with chunked prefill
        "platforms/cpu.py": 1,  # with chunked prefill
        "v1/engine/core.py": 1,
        "benchmarks/forward/main.py": 1,
    }
)


def test_vllm_has_no_unreviewed_reason_to_turn_off_prefix_caching():
    root, pattern = Path(vllm.__file__).parent, re.compile(rb"\.enable_prefix_caching = False")
    counts = Counter(
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for _ in pattern.finditer(path.read_bytes())
    )
    assert counts.total() > 5
    assert not counts - REVIEWED_ASSIGNMENT_COUNTS


def count_reused_tokens(engine):
    """Return the tokens that `engine` loads from the store, and whether it offers a hand-off."""
    engine.generate(PROMPT)
    engine.forget()
    return engine.generate(PROMPT).loaded, engine.prefill(PROMPT) is not None


def test_the_operator_may_turn_off_vllms_cache_alone(start, store):
    assert count_reused_tokens(start(prefix_caching=False)) == (96, True)


def test_a_model_that_computes_its_prompt_in_one_step_reuses_nothing(start, store, caplog):
    def disable_chunked_prefill(config):
        config.scheduler_config.enable_chunked_prefill = False

    engine = start(prefix_caching=False, configure=disable_chunked_prefill)
    assert count_reused_tokens(engine) == (0, False)
    assert "chunked prefill" in caplog.text


def test_batch_invariance_is_honoured_where_only_a_worker_knows_of_it(start, store, monkeypatch):
    def disable_prefix_caching(worker, *arguments):
        initialize(worker, *arguments)
        worker.vllm_config.cache_config.enable_prefix_caching = False

    initialize = Worker.__init__
    monkeypatch.setattr(Worker, "__init__", disable_prefix_caching)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert count_reused_tokens(start()) == (0, False)


@pytest.mark.parametrize(
    ("pooling", "is_reusable"),
    [
        ({"seq_pooling_type": "MEAN"}, False),
        ({"seq_pooling_type": "CLS"}, False),
        ({"seq_pooling_type": "LAST", "tok_pooling_type": "STEP"}, False),
        ({"seq_pooling_type": "LAST"}, True),
    ],
)
def test_pooling_over_the_prompt_reuses_nothing(start, pooling, is_reusable):
    config = start().core.vllm_config  # with prefix caching on, which an operator can force
    config.model_config.pooler_config = PoolerConfig(**pooling)
    assert (find_reason_against_reuse(config) == "") == is_reusable

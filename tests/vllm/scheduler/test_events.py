"""What a cache-aware router hears of the store."""

from collections import defaultdict

import msgspec
import pytest
from vllm.config.kv_events import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

from kvferry.engines.vllm import events
from kvferry.settings import KIB
from tests.support.disk import push_out, running
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import Plan

PROMPT = prompt_of(100)


class Router:
    """By medium, each block's hash with all that its event said of it."""

    def __init__(self, start, plan=None, **options):
        def configure(config):
            config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

        self.blocks, self.engine = defaultdict(dict), start(plan, configure=configure, **options)
        self.engine.scheduler.kv_event_publisher.publish = self.hear

    def hear(self, batch):
        for event in msgspec.msgpack.decode(
            msgspec.msgpack.encode(batch), type=KVEventBatch
        ).events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
            elif isinstance(event, BlockRemoved):
                for name in event.block_hashes:
                    del self.blocks[event.medium][event.group_idx, name]
            elif event.kv_cache_spec_kind == "full_attention":
                self._add(event, self.blocks[event.medium])

    def _add(self, event, known):
        parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
        for at, name in enumerate(event.block_hashes):
            assert event.medium == "GPU" or (event.group_idx, name) not in known
            tokens = event.token_ids[at * size : (at + 1) * size]
            known[event.group_idx, name] = parents[at], tokens, event.extra_keys[at]

    def serve(self, prompt, **fields):
        """Steps only for as long as vLLM's own loop would."""
        self.engine.generate(prompt, **fields)
        self.engine.run_until(lambda: not self.engine.scheduler.has_requests())

    def counts(self):
        return [len(self.blocks[medium]) for medium in ("CPU", "STORAGE")]


@pytest.mark.parametrize(
    ("plan", "blocks"),
    [
        (Plan(), 12),
        (Plan(block=32, tp=2, cuts=(1,), is_async=True), 6),
        (Plan(layers=("window", "full") * 2), 12),
    ],
)
def test_stored_blocks_are_announced_once_and_as_vllm_names_them(start, store, plan, blocks):
    router = Router(start, plan)
    for prompt in PROMPT, PROMPT, PROMPT[:64] + prompt_of(40, seed=1):
        router.serve(prompt)
    router.serve(PROMPT[:70], cache_salt="tenant")
    assert router.counts() == [blocks, 0]
    assert router.blocks["CPU"] == router.blocks["GPU"]


def test_a_load_is_announced_also_after_a_reset(start, store):
    other, router = start(), Router(start)
    other.generate(PROMPT)
    other.settle()
    for _ in range(2):
        router.serve(PROMPT)
        assert router.counts() == [6, 0]
        router.engine.forget()
        router.serve(PROMPT[:5])
        assert router.counts() == [0, 0]


def test_blocks_are_followed_from_tier_to_tier_and_out(start, folder, monkeypatch):
    monkeypatch.setattr(events, "SWEEP_EVERY_S", 0.02)
    with running(folder / "d", memory="256KiB") as store:
        router = Router(start, store=store.address)
        router.serve(PROMPT)
        for change, counts in (lambda: push_out(store, 256 * KIB), [0, 6]), (store.clear, [0, 0]):
            change()
            while router.counts() != counts:
                router.serve(PROMPT[:5])
            assert not counts[1] or router.blocks["STORAGE"] == router.blocks["GPU"]


def test_blocks_that_are_saved_again_are_announced_without_a_sweep(start, monkeypatch):
    monkeypatch.setattr(events, "SWEEP_EVERY_S", 0.02)
    with running("", memory="64KiB", disk_size=None) as store:
        router = Router(start, store=store.address)
        router.serve(PROMPT)
        store.put(["another"], [bytes(32 * KIB)])
        while router.counts() == [6, 0]:
            router.serve(PROMPT[:5])
        assert router.counts() > [0, 0]
        monkeypatch.setattr(events, "SWEEP_ROWS", 0)
        router.serve(PROMPT)
        assert router.counts() == [6, 0]


def test_past_the_limit_the_oldest_are_withdrawn(start, store, monkeypatch):
    monkeypatch.setattr(events, "MAX_ROWS", 13)
    router = Router(start)
    for seed in range(4):
        router.serve(prompt_of(100, seed=seed))
    assert [*router.blocks["CPU"]] == [*router.blocks["GPU"]][-12:]

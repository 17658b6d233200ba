"""Each prompt token has exactly one outcome, whatever the number of ranks."""

import pickle

import pytest

from kvferry.bench.serving import serve
from kvferry.cache import pieces
from kvferry.engines.vllm import KVFerryConnector
from kvferry.settings import KIB, load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.support.agents import LOOPBACK
from tests.support.disk import damage, push_out, running
from tests.support.relay import Relay
from tests.support.waiting import eventually, freeze
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.pages import WINDOW
from tests.vllm.support.simulated import Plan
from tests.vllm.support.specs import RETRIES_LOADS

PROMPT = prompt_of(100)
LONGER = PROMPT + prompt_of(50, seed=1)
TOKEN_BYTES = 4 * 2 * 16 * 4
RANKS = pytest.mark.parametrize("plan", [Plan(), Plan(tp=2), Plan(tp=4, cuts=(1,), is_async=True)])


def taken(engine):
    """As vLLM's logger gathers it."""
    stats = KVFerryConnector.build_kv_connector_stats()
    while engine.stats:
        stats.aggregate(KVFerryConnector.build_kv_connector_stats(engine.stats.pop(0)))
    return stats


def outcomes(engine, prompt=PROMPT, params=None, **fields):
    """Checked against the tokens that the workers were really given."""
    engine.stats.clear()
    reply = engine.generate(prompt, 2, params, **fields)
    engine.settle()
    engine.latest = taken(engine)
    (record,) = engine.latest.records
    reused = sum(record.tokens.get(name, 0) for name in ("engine", "memory", "disk", "peer"))
    assert (record.prompt_tokens, reused) == (len(prompt), len(prompt) - reply.computed)
    return record.tokens


def failures(stats):
    line = stats.reduce()
    return [line[f"Num {name}"] for name in ("failed transfers", "failed recvs", "KV expired reqs")]


@RANKS
def test_new_own_stored_and_evicted_tokens(start, plan):
    with running("", memory="256KiB", disk_size=None) as store:
        engine, other = start(plan, store=store.address), start(store=store.address)
        assert outcomes(engine) == {"never_seen": 96, "tail": 4}
        assert engine.latest.reduce()["Store save MB"] == round(96 * TOKEN_BYTES / 2**20, 3)
        assert outcomes(engine) == {"engine": 96, "tail": 4}
        engine.forget()
        assert outcomes(engine, PROMPT[:40]) == {"memory": 32, "tail": 8}
        assert outcomes(engine, LONGER) == {"engine": 32, "memory": 64, "never_seen": 48, "tail": 6}
        line = engine.latest.reduce()
        assert min(line["Avg lookup time (ms)"], line["Avg load time (ms)"]) > 0
        assert line["Num successful transfers"] == 0
        assert outcomes(other, LONGER) == {"memory": 144, "tail": 6}
        push_out(store, 256 * KIB)
        engine.forget()
        assert outcomes(engine, LONGER + PROMPT) == {"evicted": 144, "never_seen": 96, "tail": 10}
        eventually(lambda: store.status()["requests"]["requests"] == 6)
        assert sum(store.status()["requests"]["tokens"].values()) == 790


@RANKS
def test_the_disk_and_its_damage(start, folder, plan):
    with running(folder / "disk", memory="256KiB") as store:
        engine = start(plan, store=store.address)
        outcomes(engine)
        engine.forget()
        push_out(store, 256 * KIB)
        assert outcomes(engine, PROMPT[:40]) == {"disk": 32, "tail": 8}
        engine.forget()
        assert outcomes(engine) == {"memory": 32, "disk": 64, "tail": 4}
        engine.forget()
        push_out(store, 256 * KIB)
        damage(folder / "disk")
        assert outcomes(engine, LONGER) == {"damaged": 96, "never_seen": 48, "tail": 6}


def test_an_absent_store_hears_of_its_misses_later_and_a_frozen_one_counts_once(start, address):
    engine = start(tp=2, timeout_s=0.3)
    assert outcomes(engine) == {"store_unreachable": 96, "tail": 4}
    with serve("--listen", address, "--memory", "8MiB") as serving:
        frozen = freeze(serving.process)
        assert outcomes(engine, prompt_of(100, 1)) == {"timed_out": 96, "tail": 4}
        frozen.resume()
        assert outcomes(engine, PROMPT[:9]) == {"tail": 9}
        status = engine.connector._scheduler._reporter._store.status
        expected = {"store_unreachable": 96, "timed_out": 96, "tail": 17}
        eventually(lambda: status()["requests"]["tokens"] == expected)


def test_an_entry_evicted_on_one_rank_after_the_lookup(start, store, monkeypatch):
    engine, read = start(tp=2), pieces.read
    outcomes(engine)
    engine.forget()

    def evict_and_read(client, prefix, covers):
        if (part := prefix.part).shard.first_head:
            store.delete(part.piece_keys(prefix.stretch.keys[4:5], prefix.group, part.shard))
        return read(client, prefix, covers)

    monkeypatch.setattr(pieces, "read", evict_and_read)
    found = {"memory": 64, "evicted": 32} if RETRIES_LOADS else {"evicted": 96}
    assert outcomes(engine, LONGER) == found | {"never_seen": 48, "tail": 6}


@pytest.mark.parametrize(
    ("ours", "theirs"), [("FLASH_ATTN", "CPU_ATTN"), ("CPU_ATTN", "FLASH_ATTN")]
)
def test_only_what_a_misfit_has_stored_is_incompatible(start, store, ours, theirs):
    outcomes(start(backend=theirs, block=32, tp=2))
    engine = start(backend=ours, block=32)
    assert outcomes(engine, PROMPT + LONGER[:30]) == {
        "incompatible": 96,
        "never_seen": 32,
        "tail": 2,
    }


def test_what_cannot_be_cached_or_lacks_a_snapshot(start, store):
    engine = start(layers=("full", "window"), max_tokens=2048, blocks=800)
    assert outcomes(engine, sampling={"prompt_logprobs": 1}) == {"uncacheable": 100}
    text = prompt_of(1000, seed=2)
    outcomes(engine, text)
    engine.forget()
    assert outcomes(engine, text[:160] + PROMPT) == {
        "no_snapshot": 160,
        "never_seen": 96,
        "tail": 4,
    }


@RANKS
def test_a_hand_off_counts_its_tokens_once_and_each_ranks_bytes(start, plan):
    prefill, decode = start(tp=2), start(plan)
    outcomes(decode, PROMPT[:40])
    assert outcomes(decode, PROMPT, prefill.prefill(PROMPT)) == {
        "engine": 32,
        "peer": 67,
        "tail": 1,
    }
    stats, replicas = pickle.loads(pickle.dumps(decode.latest)), max(1, plan.tp // 2)
    assert sum(stats.data["bytes_transferred"]) == 67 * TOKEN_BYTES * replicas
    assert sum(copy.nbytes for copy in stats.copies) == 67 * TOKEN_BYTES * replicas
    assert failures(stats) == failures(taken(prefill)) == [0, 0, 0]
    assert decode.workers[0].connector.get_kv_connector_stats() is None


@pytest.mark.parametrize("reason", ["peer_unreachable", "ticket_ended", "incompatible", "damaged"])
def test_a_failed_hand_off_counts_once(start, reason):
    prefill, decode = start(tp=2, lease_s=0.2 if reason == "ticket_ended" else 30), start(tp=4)
    params = prefill.prefill(prompt_of(100, seed=reason == "incompatible"))
    if reason == "peer_unreachable":
        prefill.close()
    elif reason == "damaged":
        params["kvferry_ticket"] = params["kvferry_ticket"][:-9]
    elif reason == "ticket_ended":
        prefill.run_until(lambda: not prefill.scheduler.has_requests())
        assert failures(taken(prefill)) == [0, 0, 1]
    assert outcomes(decode, PROMPT, params) == {reason: 99, "tail": 1}
    assert decode.latest.records[0].failed_hand_offs == {reason: 1}
    assert failures(decode.latest) == [0, 1, 0]


def test_a_window_that_vllm_replays(start, store):
    engine, prompt = start(layers=("latent", "replayed"), tp=2), prompt_of(200)
    outcomes(engine, prompt)
    assert outcomes(engine, prompt) == {"engine": 192 - WINDOW, "replayed": WINDOW, "tail": 8}
    engine.forget()
    assert outcomes(engine, prompt) == {"memory": 192 - WINDOW, "replayed": WINDOW, "tail": 8}
    engine.forget()
    assert outcomes(engine, prompt[:20]) == {"unused": 16, "tail": 4}


def test_a_preempted_request_has_one_record(start, store):
    engine = start(blocks=16, max_tokens=200)
    for name in [engine.add(prompt_of(100, seed), 60) for seed in range(2)]:
        preempted = engine.scheduler.requests[name]
        engine.reply(name)
    assert preempted.num_preemptions
    assert [each.tokens for each in taken(engine).records] == [{"never_seen": 96, "tail": 4}] * 2


def test_a_link_that_is_slower_than_the_model(start):
    with (
        StoreServer([parse_address(LOOPBACK)], load_settings({"memory": "16MiB"})) as server,
        Relay(server.addresses[0]) as link,
    ):
        engine = start(store=link.address)
        assert outcomes(engine) == {"never_seen": 96, "tail": 4}
        link.bytes_per_s = 80_000
        for source in "memory", "memory", "memory", "slow_link":
            engine.forget()
            assert outcomes(engine) == {source: 96, "tail": 4}

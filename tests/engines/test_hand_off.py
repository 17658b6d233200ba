import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry
from kvferry.engines.transformers import PrefixCache, passes
from kvferry.errors import LayoutError, UnsupportedModelError
from kvferry.kv.spans import total_bytes
from kvferry.transfer import borrowing
from tests.support.agents import LINK_SETTINGS
from tests.support.models import left_pad, prompt, reused_exactly, run, tiny_hybrid, tiny_model
from tests.support.remote import spawn
from tests.support.waiting import eventually


class PrefillProcess:
    def __init__(self, address):
        self.cache = PrefixCache(tiny_model(), address)

    def prefill(self, length, seed):
        return self.cache.prefill(prompt(length, seed)).ticket


@pytest.fixture
def decode(store):
    """It shares no entries with `cache`, so all that it reuses was handed to it."""
    with (
        kvferry.connect(store.address, namespace="decode") as own,
        PrefixCache(tiny_model(), own) as decoder,
    ):
        yield decoder


@pytest.mark.parametrize("link", ["cma", "tcp"])
@pytest.mark.parametrize("length", [2, 16, 37])
def test_all_but_the_last_token_is_handed_over(store, decode, link, length):
    with kvferry.Agent(**LINK_SETTINGS[link]) as agent:
        offer = PrefixCache(tiny_model(), store, agent=agent).prefill(prompt(length))
        assert reused_exactly(decode, prompt(length), offer.ticket) == length - 1
        assert (decode.last.source, decode.last.link, offer.wait(10)) == (
            "hand-off",
            link,
            "pulled",
        )


@pytest.mark.slow
def test_another_process_with_another_hash_seed(cache, decode):
    with spawn(PrefillProcess, cache.store.address, env={"PYTHONHASHSEED": "123"}) as prefill:
        assert reused_exactly(decode, prompt(37), prefill.prefill(37, 0)) == 36
        ticket = prefill.prefill(50, 1)
    assert reused_exactly(decode, prompt(50, 1), ticket) == 0  # its owner is dead
    assert reused_exactly(cache, prompt(50, 1), ticket) == 49
    assert cache.last.source == "store"


def test_a_batch_with_a_ticket_for_each_row(cache, decode):
    prompts = [prompt(37), prompt(20, seed=1)]
    ids, mask = left_pad(prompts)
    tickets = [cache.prefill(each).ticket for each in prompts]
    with pytest.raises(LayoutError, match="for each"):
        run(decode, ids, ticket=tickets[0])
    assert reused_exactly(decode, ids, tickets, attention_mask=mask) == 36 + 19


def test_a_ticket_loads_only_into_its_own_prompt_model_and_salt(cache, decode, caplog):
    ticket = cache.prefill(prompt(37)).ticket
    assert reused_exactly(decode, prompt(37, seed=1), ticket) == 0
    assert "another prompt" in caplog.text
    for model, salt in ((tiny_model(seed=1), None), (tiny_model(), "tenant")):
        with PrefixCache(model, decode.store, salt=salt) as other:
            assert reused_exactly(other, prompt(37), ticket) == 0
    assert reused_exactly(decode, prompt(37), ticket) == 36


def test_a_spent_or_damaged_ticket_is_a_miss(cache, decode):
    offer = cache.prefill(prompt(37), ttl_s=0.01)
    assert offer.wait(10) == "expired"
    assert reused_exactly(decode, prompt(37), offer.ticket) == 0
    assert reused_exactly(decode, prompt(37, seed=1), "garbage") == 0


def test_a_ticket_that_cannot_be_used_is_released_and_its_memory_freed(cache, decode):
    offer = cache.prefill(prompt(37))
    (pages,) = [weakref.ref(region.pages) for region in cache._agent._regions]
    assert reused_exactly(decode, prompt(37), offer.ticket, use_cache=False) == 0
    assert offer.wait(10) == "released"
    eventually(lambda: pages() is None)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral", "lfm2"])
def test_an_offer_made_before_the_work_is_filled_as_it_goes(store, kind, monkeypatch):
    monkeypatch.setattr(passes, "_PASS_TOKENS", 32)
    model, offers = tiny_model() if kind == "llama" else tiny_hybrid(kind), []
    with PrefixCache(model, store) as cache:
        assert cache.prefill(prompt(70), on_offer=offers.append) is offers[0]
        store.clear()
        assert reused_exactly(cache, prompt(70), offers[0].ticket) == 69


def test_the_decoder_pulls_early_layers_while_the_last_is_computed(cache, decode, monkeypatch):
    pulled, read = [], borrowing.read
    attention = cache.model.model.layers[-1].self_attn
    forward = type(attention).forward

    def counted(*arguments):
        pulled.append(total_bytes(arguments[3].spans))
        return read(*arguments)

    def waiting(self, *args, **kwargs):
        if self is attention:
            eventually(lambda: sum(pulled) == 36 * 2 * 2 * 16 * 4)  # the first layer
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(borrowing, "read", counted)
    monkeypatch.setattr(type(attention), "forward", waiting)
    with ThreadPoolExecutor() as threads:
        decoded = []
        cache.prefill(
            prompt(37),
            on_offer=lambda offer: decoded.append(
                threads.submit(reused_exactly, decode, prompt(37), offer.ticket)
            ),
        )
        assert (decoded[0].result(), decode.last.source) == (36, "hand-off")


def test_a_prefill_that_fails_halfway_revokes_its_offer(cache, decode):
    offers = []

    def change_weights(offer):
        offers.append(offer)
        cache.model.model.layers[-1].self_attn.k_proj.weight.data += 1

    with pytest.raises(UnsupportedModelError, match="changed during"):
        cache.prefill(prompt(37), on_offer=change_weights)
    assert offers[0].wait(10) == "revoked"
    assert reused_exactly(decode, prompt(37), offers[0].ticket) == 0

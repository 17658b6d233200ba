"""The layout is never guessed: any arrangement to any other, against a naive reference."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kvferry
from kvferry.errors import BlockError, LayoutError
from kvferry.kv import Layout, Shard, divide
from kvferry.kv.plan import Stream, locate, place, stream_from
from kvferry.memory.pages import as_pages
from kvferry.memory.rows import stream_rows
from tests.support.agents import agent_pair
from tests.support.paged import ARRANGEMENTS, DIM, POISON, Rank, shards

engines = st.tuples(
    st.sampled_from([(0, 5), (0, 2, 5), (0, 1, 4, 5)]),  # pipeline stages
    st.sampled_from([1, 2, 4, 8]),  # tensor-parallel ranks
    st.sampled_from([1, 16, 32, 64]),  # tokens a block
    st.sampled_from(ARRANGEMENTS),
)
MLA, GQA = (1, 1), (2, 2)  # heads, and tensors a layer


def ranks_of(agent, engine, model, tokens):
    cuts, parallel, block_tokens, arrangement = engine
    return [
        Rank(agent, layers, heads, block_tokens, arrangement, tokens, model[1], seed)
        for seed, (layers, heads) in enumerate(shards(cuts, parallel, model[0]))
    ]


@pytest.mark.parametrize("link", ["shm", "cma", "tcp"])
@settings(max_examples=30)
@given(
    engines, engines, st.sampled_from([MLA, (1, 2), GQA, (8, 2)]), st.integers(1, 140), st.data()
)
def test_any_engine_to_any_other(link, prefill, decode, model, tokens, data):
    skip = data.draw(st.sampled_from([0, tokens // 3, tokens]))
    with agent_pair(link) as (owner, reader):
        sources = [rank.compute() for rank in ranks_of(owner, prefill, model, tokens)]
        held = [Layout.from_bytes(rank.region.layout.to_bytes()).shard for rank in sources]
        for number, target in enumerate(ranks_of(reader, decode, model, tokens)):
            moved = 0
            shares = divide(target.region.layout.shard, held, number)
            for source, share in zip(sources, shares, strict=True):
                if share:
                    ticket = owner.offer(source.region, source.blocks, tokens=tokens).ticket
                    options = {"shard": share, "skip_tokens": skip}
                    moved += (
                        reader.pull(ticket, target.region, target.blocks, **options).wait().nbytes
                    )
            assert np.array_equal(target.cells, target.expected(skip))
            assert moved == (target.cells != POISON).sum() * 4  # so each byte was written once


@settings(max_examples=30)
@given(engines, engines, st.integers(1, 140))
@example(((0, 5), 1, 64, "bthpd"), ((0, 5), 1, 16, "pbhtd"), 70)
def test_store_entries_do_not_depend_on_the_arrangement(writer, reader, tokens):
    with kvferry.Agent() as agent, kvferry.connect(memory="4MiB") as store:
        source, target = (
            Rank(agent, range(2), range(2), *engine[2:], tokens) for engine in (writer, reader)
        )
        keys = [str(index) for index in range(-(-tokens // 16))]
        source.compute()
        stream = Stream(source.pages.layout.shard, 0, tokens, 16)
        store.put(keys, stream_rows(source.pages, np.array(source.blocks), stream))
        store.get(keys, into=stream_rows(target.pages, np.array(target.blocks), stream))
        assert np.array_equal(target.cells, target.expected())


def test_replicas_share_the_load():
    replicas = [Shard((0,), 0, 1)] * 4
    chosen = [divide(replicas[0], replicas, rank).index(replicas[0]) for rank in range(4)]
    assert chosen == [0, 1, 2, 3]


def test_a_gap_between_holders_is_named():
    with pytest.raises(LayoutError, match="layer 1, head 2"):
        divide(Shard((0, 1), 0, 4), [Shard((0, 1), 0, 2), Shard((0,), 2, 2)])


def test_a_pull_that_would_fill_part_of_each_block_is_refused():
    with agent_pair("shm") as (owner, reader):
        source = Rank(owner, range(2), range(1), 16, "pbhtd", 16).compute()
        target = Rank(reader, range(2), range(4), 16, "pbhtd", 16)
        with pytest.raises(LayoutError, match="heads 0 to 3"):
            reader.pull(owner.offer(source.region, source.blocks).ticket, target.region, [0]).wait()
        assert (target.cells == POISON).all()


def test_opaque_pages_move_only_between_equal_encodings():
    with agent_pair("cma") as (owner, reader):
        source, target = (
            agent.register(
                kvferry.paged_kv([np.ones((2, 2, 16, 8))], "block head dim dim", encoding=name)
            )
            for agent, name in ((owner, "K transposed"), (reader, "plain"))
        )
        with pytest.raises(LayoutError, match="K transposed"):
            reader.pull(owner.offer(source, [0]).ticket, target, [0]).wait()


def test_a_selected_partial_block_stays_partial():
    with agent_pair("tcp") as (owner, reader):
        source = Rank(owner, range(1), range(1), 16, "pbhtd", 40).compute()
        target = Rank(reader, range(1), range(1), 16, "pbthd", 40)
        ticket = owner.offer(source.region, source.blocks, tokens=40).ticket
        with pytest.raises(BlockError, match="select it last"):
            reader.pull(ticket, target.region, target.blocks[1:], select=[2, 1]).wait()
        reader.pull(ticket, target.region, target.blocks[1:], select=[1, 2]).wait()
        assert np.array_equal(target.cells, target.expected(skip_tokens=16))


def span_count(pages, blocks):
    placed = place(pages.layout, np.array(blocks))
    return len(locate(placed, pages.bases, stream_from(placed, pages.layout.shard)))


def test_neighbours_are_merged():
    assert span_count(as_pages(np.zeros((9, 5))), [1, 2, 3, 7, 8, 0]) == 3


@pytest.mark.parametrize(
    ("arrangement", "count"), [("pbhtd", 2), ("pbthd", 2), ("bhtpd", 1), ("bthpd", 1)]
)
def test_a_page_is_one_span_in_its_own_order(arrangement, count):
    with kvferry.Agent() as agent:
        assert span_count(Rank(agent, range(1), range(4), 16, arrangement, 16).pages, [1]) == count


@pytest.mark.parametrize(
    ("layers", "axes"),
    [
        ([np.zeros((2, 2, DIM))], "block heads dim"),
        ([np.zeros((2, 2, DIM))], "block head token dim"),
        ([np.zeros((2, 2, DIM)), np.zeros((3, 2, DIM))], "block head dim"),
        ([(np.zeros((2, DIM)),) * 2, np.zeros((2, DIM))], "block dim"),
        ([], "block dim"),
    ],
)
def test_unknown_layouts_are_refused(layers, axes):
    with pytest.raises(LayoutError):
        kvferry.paged_kv(layers, axes)

import torch

import kvferry
from tests.support.cluster import NameServer, node_here
from tests.support.interrupts import fail_thread_starts
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import NO_LOOKUP

IPS = "127.0.0.2", "127.0.0.3"


def test_engines_of_other_shapes_share_through_a_cluster_that_loses_a_node(start):
    prompt = prompt_of(100)
    with NameServer(IPS) as names:
        cluster = names.address
        kept, lost = (node_here(cluster, f"tcp://{ip}:{names.node_port}", replicas=2) for ip in IPS)
        with kept:
            with lost:
                writer = start(tp=2, store=cluster)
                writer.generate(prompt)
                writer.forget()
                assert writer.generate(prompt).loaded == 96
            assert start(store=cluster).generate(prompt).loaded == 96
            with kvferry.connect(cluster) as store:
                eventually(lambda: store.status()["requests"]["tokens"].get("memory", 0) >= 96)


def test_an_engine_that_can_start_no_thread_serves_and_recovers(start, caplog):
    prompt, embeddings = prompt_of(100), {"prompt": None, "prompt_embeds": torch.ones(40, 128)}
    with (
        NameServer(IPS[:1]) as names,
        node_here(names.address, f"tcp://{IPS[0]}:{names.node_port}"),
    ):
        prefill, engine = start(store=names.address), start(store=names.address)
        handoff_params = prefill.prefill(prompt_of(100, seed=1))
        with fail_thread_starts():
            assert engine.generate(prompt, 2, NO_LOOKUP).computed == 100
            assert engine.generate(**embeddings).computed == 40
            assert len(engine.generate(prompt_of(100, seed=1), 2, handoff_params).tokens) == 2
            engine.forget()
        assert engine.count_failed_saves()
        caplog.clear()  # the failed saves are logged as unexpected
        engine.generate(prompt)
        engine.forget()
        assert engine.generate(prompt).loaded == 96

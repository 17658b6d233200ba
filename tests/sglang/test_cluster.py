from benchmarks.sglang_pools import slots_of
from tests.sglang.support import KEYS, contents, filled, mha
from tests.support.cluster import NameServer, held, node_here

IPS = "127.0.0.2", "127.0.0.3"
PAGES = [7, 2, 3, 11, 0, 5]


def test_pages_are_shared_through_a_cluster_that_loses_a_node(attach):
    source, target = filled(mha()), mha()
    with NameServer(IPS) as names:
        cluster = names.address
        kept, lost = (node_here(cluster, f"tcp://{ip}:{names.node_port}", replicas=2) for ip in IPS)
        with kept as node:
            with lost:
                writer = attach(source, {"store": cluster})
                assert all(writer.batch_set_v1(KEYS, slots_of(PAGES, source)))
            reader = attach(target, {"store": cluster})
            assert reader.batch_exists(KEYS) == 6
            assert all(reader.batch_get_v1(KEYS, slots_of(PAGES, target)))
            assert contents(target, PAGES) == contents(source, PAGES)
            assert reader.clear()
            assert held(node) == 0

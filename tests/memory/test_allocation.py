import gc
import os

import numpy as np
import pytest

from kvferry.errors import LayoutError, LimitError
from kvferry.memory.arena import allocate, arenas_holding, map_received, new_memory_file
from kvferry.memory.headroom import headroom
from kvferry.memory.landing import Landing
from kvferry.settings import GIB, MIB
from tests.support.waiting import resources


def test_an_arena_lives_exactly_as_long_as_its_views():
    gc.collect()
    before = resources()
    view = allocate((4, MIB), np.uint8)[1:]
    assert not view.any()
    assert len(arenas_holding([view.ctypes.data])) == 1
    del view
    assert resources() == before


@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 4), "u1"), ((2.5,), "u1"), (4, object), (4, "x")]
)
def test_bad_allocations(shape, dtype):
    with pytest.raises(LayoutError):
        allocate(shape, dtype)


def test_an_allocation_beyond_the_headroom_fails_before_taking_any():
    with pytest.raises(LimitError, match="does not fit"):
        allocate((1 << 25, 1 << 25), np.uint8)


def test_memory_that_its_owner_could_shrink_is_not_mapped():
    with os.fdopen(new_memory_file()) as file, pytest.raises(OSError, match="shrink"):
        map_received(file.fileno(), writable=False)


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 3 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB}",
}
CGROUP_V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_active_file {GIB}",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1_IN_A_CONTAINER])
def test_headroom_is_the_tightest_limit_less_what_cannot_be_reclaimed(folder, files):
    for name, content in (files | {"proc/meminfo": "MemAvailable: 99999999 kB"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    assert headroom(folder) == (2 * GIB, "the cgroup's memory limit of 4 GiB")


def test_the_landing_buffer_is_lent_again_only_after_its_last_view():
    landing = Landing(4096)
    view = landing.take(100)[10:]
    start = view.ctypes.data - 10
    assert not np.shares_memory(landing.take(100), view)
    del view
    assert landing.take(4096).ctypes.data == start
    assert len(landing.take(5000)) == 5000

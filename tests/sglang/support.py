import torch
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from benchmarks.sglang_pools import device_pool, host_pool

PAGES = 12
KEYS = [f"{number:064x}" for number in range(6)]


def mha(layout="page_first", **geometry):
    return host_pool(device_pool(**geometry), layout, PAGES)


def mla(layout="page_first"):
    device = MLATokenToKVPool(8, 4, torch.bfloat16, 16, 8, 3, "cpu", False)
    return host_pool(device, layout, PAGES, MLATokenToKVPoolHost, target_layer_num=3)


def mamba(layout="page_first", side_states=0):
    info = MambaStateBufferInfo(
        temporal=torch.zeros(2, PAGES, 2, 4, 4),
        conv=(torch.zeros(2, PAGES, 8, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(PAGES, 5),) * side_states,
    )
    return MambaPoolHost(info, 1, 0, device_capacity=PAGES - 1, pin_memory=False, layout=layout)


def contents(pool, pages=range(PAGES)):
    """By SGLang's own way of reading a page, which the backend's pointers do not go through."""
    flat = (pool.get_data_page(page * pool.page_size) for page in pages)
    return [bytes(each.view(torch.uint8).numpy()) for each in flat]


def filled(pool, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for page in range(PAGES):
        data = pool.get_dummy_flat_data_page()
        data.view(torch.uint8).random_(generator=generator)
        pool.set_from_flat_data_page(page * pool.page_size, data)
    return pool

import pytest
import torch

import kvferry
from kvferry.engines.transformers import PrefixCache
from tests.support.models import tiny_model


@pytest.fixture
def store():
    with kvferry.connect(memory="32MiB") as client:
        yield client


@pytest.fixture
def cache(store):
    with PrefixCache(tiny_model(), store) as prefix_cache:
        yield prefix_cache


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Tiny models run faster so, and much faster on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

import functools
import multiprocessing.util

import pytest

from kvferry.bench.serving import serve
from tests.vllm.support.checkpoints import save_checkpoint


@pytest.fixture(scope="session", autouse=True)
def _lasting_folder_for_forks():
    multiprocessing.util.get_temp_dir()  # otherwise it would be in the first test's folder


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    @functools.cache
    def checkpoint(kind, seed=0, nan_token=None):
        return save_checkpoint(kind, tmp_path_factory.mktemp(kind), seed, nan_token)

    return checkpoint


@pytest.fixture
def store(address):
    with serve("--listen", address, "--memory", "512MiB") as serving:
        yield serving

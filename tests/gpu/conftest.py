import pytest

from tests.support.gpus import any_gpu, only_simulated


@pytest.fixture
def gpu():
    yield (found := any_gpu())
    assert not getattr(found, "faults", None)


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr(gpu := only_simulated(), "refusals", {})
    yield gpu
    assert not gpu.faults

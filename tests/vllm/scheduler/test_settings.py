import pytest

import kvferry
from kvferry.errors import SettingsError
from tests.vllm.support.checkpoints import prompt_of


@pytest.mark.parametrize(("name", "value"), [("ttl_s", 60), ("http", "127.0.0.1:0")])
def test_setting_without_effect_on_named_store_stops_start(start, name, value):
    with pytest.raises(SettingsError, match=f"^{name} has no effect on the vLLM connector"):
        start(**{name: value})


def test_ranks_use_namespace_and_ignore_store_variables(start, store, monkeypatch):
    monkeypatch.setenv("KVFERRY_TTL_S", "60")
    engine = start(namespace="team-a")
    engine.generate(prompt_of(100))
    engine.settle()
    with kvferry.connect(store.address, namespace="team-a") as client:
        assert client.clear() > 1
    assert store.clear() == 0

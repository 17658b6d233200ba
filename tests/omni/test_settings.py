import pytest

from kvferry.engines.omni.connector import KVFerryConnector
from kvferry.errors import SettingsError


def test_store_setting_stops_start():
    with pytest.raises(SettingsError, match=r"^disk has no effect on the vLLM-Omni connector"):
        KVFerryConnector({"stage_id": 0, "disk": "unused-directory"})


@pytest.mark.parametrize(("memory", "is_logged"), [("5MB", False), ("16MiB", True)])
def test_memory_that_differs_from_edge_budget_is_logged(folder, caplog, memory, is_logged):
    config = {"namespace": folder.name}
    with (
        KVFerryConnector(config | {"stage_id": 1, "memory": "5MB"}),
        KVFerryConnector(config | {"stage_id": 0, "memory": memory}) as sender,
    ):
        assert sender.put("0", "1", "key", {"value": 1})[0]
    assert ("is not applied" in caplog.text) == is_logged

import pytest

import kvferry
from kvferry.errors import SettingsError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ttl_s", 60),
        ("memory", "1MiB"),
        ("namespace", "team-a"),
        ("advertise_host", "localhost"),
        ("socket_group", "users"),
    ],
)
def test_setting_without_effect_is_rejected_unless_from_environment(monkeypatch, name, value):
    with pytest.raises(SettingsError, match=f"^{name} has no effect"):
        kvferry.Agent(**{name: value})
    monkeypatch.setenv(f"KVFERRY_{name.upper()}", str(value))
    kvferry.Agent().close()

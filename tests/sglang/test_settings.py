import pytest

from kvferry.errors import SettingsError
from tests.sglang.support import mha


@pytest.mark.parametrize(
    ("name", "value"), [("ttl_s", 60), ("memory", "8MiB"), ("listen", "tcp://127.0.0.1:0")]
)
def test_setting_without_effect_on_named_store_stops_start(attach, name, value):
    with pytest.raises(SettingsError, match=f"^{name} has no effect on the SGLang backend"):
        attach(mha(), {name: value})

import gc
import os

import pytest

import kvferry
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.cluster.validation import validate_engine_settings
from kvferry.memory.headroom import headroom
from kvferry.settings import AGENT_SETTINGS, load_settings
from kvferry.store.admin import default_address
from kvferry.store.connect import open_store
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.support.remote import RemoteClient, spawn
from tests.support.waiting import at_most, eventually, resources


def test_clients_share_one_embedded_store_until_the_last_closes():
    gc.collect()
    baseline = resources()
    with kvferry.connect() as first:
        with kvferry.connect() as second:
            second.put(["k"], [b"shared"])
        assert first.get(["k"]) == [b"shared"]
        with spawn(RemoteClient, first.address) as other_process:
            assert other_process.get_text("k") == "shared"
        assert first.status()["tiers"]["memory"]["budget_bytes"] < headroom().nbytes / 2
    eventually(lambda: at_most(baseline))


def test_a_forgotten_client_is_cleaned_up():
    gc.collect()
    baseline = resources()
    kvferry.connect().put(["k"], [b"v"])
    eventually(lambda: at_most(baseline))


def test_this_users_store_is_found_without_an_address():
    with serve("--memory", "1MiB") as server, kvferry.connect() as store:
        assert store.status()["pid"] == server.process.pid


def test_an_explicit_address_never_falls_back(address, monkeypatch):
    with pytest.raises(errors.PeerError, match="Cannot reach"):
        kvferry.connect(address)
    monkeypatch.setenv("KVFERRY_STORE", address)
    with pytest.raises(errors.PeerError, match="Cannot reach"):
        kvferry.connect()


def test_a_default_folder_that_others_can_write_is_not_trusted(folder):
    planted = folder / f"kvferry-{os.geteuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    with pytest.raises(errors.SettingsError, match="Another user"):
        kvferry.connect()


def test_an_agent_is_not_mistaken_for_a_store():
    with kvferry.Agent() as agent, pytest.raises(errors.ProtocolError, match="right kind"):
        kvferry.connect(agent.addresses[0])


def test_a_misspelt_setting_fails_at_once():
    with pytest.raises(errors.SettingsError, match="'namespace'"):
        kvferry.connect(namspace="a")


def test_a_second_budget_for_the_embedded_store_is_refused():
    with kvferry.connect(memory="1MiB", links="shm"), kvferry.connect(links="tcp") as second:
        assert second.put(["k"], [b"v"]) == [True]
        with pytest.raises(errors.SettingsError, match="already embeds"):
            kvferry.connect(memory="2MiB")


def test_a_store_is_embedded_at_the_address_asked_for(address):
    with open_store(load_settings({"memory": "1MiB"}), parse_address(address)) as first:
        first.put(["k"], [b"shared"])
        with kvferry.connect(address) as second:
            assert second.get(["k"]) == [b"shared"]


def test_a_store_already_at_that_address_is_joined_and_left_running(server, address):
    with open_store(load_settings({}), parse_address(address)) as late:
        late.put(["k"], [b"shared"])
    with kvferry.connect(server.addresses[1]) as other:
        assert other.get(["k"]) == [b"shared"]


def test_a_named_store_comes_before_an_address_to_embed_at(server, address, folder):
    unused = parse_address(f"unix://{folder}/unused.sock")
    with open_store(load_settings({"store": address}), unused) as store:
        store.put(["k"], [b"v"])
    assert server.memory.status()["entries"] == 1


STORE_SETTING_VALUES = {
    "memory": "2MiB",
    "disk": "unused-directory",
    "disk_size": "1MiB",
    "object_store": "s3://unused-bucket",
    "object_store_size": "1MiB",
    "quotas": "a=8KiB",
    "ttl_s": 1,
    "lease_s": 1,
}


@pytest.fixture
def default_store():
    settings = load_settings({"memory": "1MiB", "quotas": "b=8KiB"})
    with StoreServer([default_address(create_folder=True)], settings) as server:
        yield server


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("name", "value"), STORE_SETTING_VALUES.items())
def test_setting_that_running_store_lacks_is_rejected(default_store, is_named, name, value):
    address = default_store.addresses[0] if is_named else None
    with pytest.raises(errors.SettingsError, match=f"Cannot apply {name}=.*already running"):
        kvferry.connect(address, **{name: value})


def test_settings_that_running_store_has_are_accepted(default_store):
    with kvferry.connect(memory="1MiB", quotas="b=8KiB") as store:
        assert store.address == default_store.addresses[0]


def test_store_variables_do_not_affect_client_of_running_store(default_store, monkeypatch):
    for name, value in (STORE_SETTING_VALUES | {"http": "127.0.0.1:0", "replicas": 2}).items():
        monkeypatch.setenv(f"KVFERRY_{name.upper()}", str(value))
    with kvferry.connect() as store:
        assert store.address == default_store.addresses[0]


@pytest.mark.parametrize(("name", "value"), STORE_SETTING_VALUES.items())
def test_setting_that_embedded_store_lacks_is_rejected(name, value):
    with (
        kvferry.connect(memory="1MiB"),
        pytest.raises(errors.SettingsError, match=f"Cannot apply {name}=.*already embeds"),
    ):
        kvferry.connect(**{name: value})
    with kvferry.connect(memory="4MiB") as store:  # the rejected client kept no store alive
        assert store.status()["tiers"]["memory"]["budget_bytes"] == 4 << 20


def test_settings_that_embedded_store_has_are_accepted():
    settings = {"memory": "1MiB", "ttl_s": 60, "lease_s": 7}
    with (
        kvferry.connect(**settings) as first,
        kvferry.connect(**settings) as second,
        kvferry.connect(first.address, **settings) as third,
    ):
        assert first.address == second.address == third.address


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "127.0.0.1:0") for name in ("http", "lm", "resp")),
        ("listen", "tcp://127.0.0.1:0"),
        ("advertise_host", "localhost"),
        ("socket_group", "users"),
        ("cluster", "dns://localhost:7470"),
        ("replicas", 2),
        ("first_tier", "unix://@node"),
    ],
)
def test_setting_that_no_client_uses_is_rejected(name, value):
    with pytest.raises(errors.SettingsError, match=f"^{name}.* has no effect"):
        kvferry.connect(**{name: value})
    with pytest.raises(errors.SettingsError, match=f"^{name}.* has no effect"):
        validate_engine_settings(load_settings({name: value}), "an engine")


def test_engine_start_fails_for_setting_that_default_store_lacks(default_store):
    with pytest.raises(errors.SettingsError, match="Cannot apply ttl_s"):
        open_store(load_settings({"ttl_s": 1}))
    open_store(load_settings({"lease_s": 1})).close()  # the engine's agent applies it


def test_engine_with_named_store_accepts_store_settings_only_as_variables(address, monkeypatch):
    with pytest.raises(errors.SettingsError, match="ttl_s has no effect on an engine with store="):
        validate_engine_settings(load_settings({"store": address, "ttl_s": 1}), "an engine")
    monkeypatch.setenv("KVFERRY_TTL_S", "1")
    settings = load_settings({"store": address, "lease_s": 1})
    validate_engine_settings(settings, "an engine", AGENT_SETTINGS)


def test_ranks_join_engine_store_with_its_settings(server, address):
    settings = {"memory": "16MiB", "ttl_s": 60}
    with (
        open_store(load_settings(settings | {"store": address})) as by_name,
        open_store(load_settings(settings), parse_address(address)) as by_embed_address,
    ):
        by_name.put(["k"], [b"v"])
        assert by_embed_address.get(["k"]) == [b"v"]

import pytest

from kvferry.errors import SettingsError
from kvferry.settings import (
    CLIENT_SETTINGS,
    GIB,
    SERVE_SETTINGS,
    Settings,
    format_size,
    load_settings,
    parse_size,
)
from kvferry.transfer.address import TcpAddress, UnixAddress, advertised, parse_address


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        *[(text, 8 * GIB) for text in ("8GiB", "8 GiB", " 8gib\r\n", "8Gi", "8192MiB", "8\xa0GiB")],
        *[(text, 8 * 10**9) for text in ("8GB", "8 gb", "8000MB", "8000000000", "8000000000 B")],
        ("1.5KiB", 1536),
    ],
)
def test_sizes_as_people_write_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GB", "8 GiBs", "1e9", "1.024", "9" * 99])
def test_malformed_sizes_show_the_right_form(text):
    with pytest.raises(SettingsError, match="like 512MiB"):
        parse_size(text)


def test_an_ambiguous_size_offers_both_readings():
    with pytest.raises(SettingsError, match="8GB or 8GiB"):
        parse_size("8g")


def test_sizes_are_printed_in_the_largest_unit():
    assert list(map(format_size, [5, 1536, 8 * GIB])) == ["5 B", "1.5 KiB", "8 GiB"]


def test_an_unknown_key_names_the_nearest():
    with pytest.raises(SettingsError, match=r"'timeout'.*'timeout_s'"):
        load_settings({"timeout": 3})


def test_arguments_beat_variables_and_unknown_variables_are_ignored(monkeypatch):
    variables = {"MEMORY": "1 GiB", "LINKS": "TCP, shm", "TIMEOUT_S": "2.5", "PORT": "tcp://x:1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"KVFERRY_{name}", value)
    settings = load_settings({"timeout_s": 1})
    assert (settings.memory, settings.links, settings.timeout_s) == (GIB, ("tcp", "shm"), 1)


@pytest.mark.parametrize(
    ("name", "value"), [("LINKS", "rdma"), ("MEMORY", "8"), ("TIMEOUT_S", "0"), ("LEASE_S", "nan")]
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"KVFERRY_{name}", value)
    with pytest.raises(SettingsError, match=f"KVFERRY_{name}"):
        load_settings({})


def test_the_token_is_trimmed_and_never_printed():
    settings = load_settings({"token": "hunter2\n"})
    assert settings.token == "hunter2"
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("unix:///run/a b.sock", UnixAddress("/run/a b.sock")),
        (" TCP://LocalHost:80/\n", TcpAddress("localhost", 80)),
        ("tcp://[::1]:9", TcpAddress("::1", 9)),
    ],
)
def test_addresses(text, parsed):
    assert parse_address(text) == parsed == parse_address(str(parsed))


@pytest.mark.parametrize(
    "text",
    ["localhost:80", "tcp://host", "tcp://h:99999", "unix://relative", "unix:///" + "x" * 200],
)
def test_malformed_addresses(text):
    with pytest.raises(SettingsError):
        parse_address(text)


def test_a_wildcard_is_never_advertised():
    wildcard = TcpAddress("0.0.0.0", 7)
    assert advertised(wildcard, "pod.example") == TcpAddress("pod.example", 7)
    assert advertised(wildcard, None).host != wildcard.host


CONFIG = """memory = "8 GiB"  # per host
Disk-Size = 1073741824
listen = ["unix:///run/kvferry.sock"]
ttl_s = 60

[quotas]
Team-A = "1GiB"
"""


@pytest.mark.parametrize("text", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n")])
def test_flags_and_variables_override_a_file(folder, monkeypatch, text):
    (path := folder / "kvferry.toml").write_bytes(text.encode())
    settings = load_settings({}, path)
    assert (settings.memory, settings.disk_size, settings.ttl_s) == (8 * GIB, GIB, 60)
    assert settings.quotas == {"Team-A": GIB}
    monkeypatch.setenv("KVFERRY_QUOTAS", "a=1GiB, b = 2 GiB")
    settings = load_settings({"memory": "1GiB"}, path)
    assert (settings.memory, settings.quotas) == (GIB, {"a": GIB, "b": 2 * GIB})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memroy = "1GiB"', "Did you mean 'memory'"),
        ("memory = 8GiB", "line 1"),
        ("memory = 8", "memory in .*Give a unit"),
        ('memory = "1GiB"\nMemory = "2GiB"', "two ways"),
        ('quotas = ["a=1GiB", "a=2GiB"]', "each namespace once"),
        ("ttl_s = 0", "ttl_s in"),
    ],
)
def test_a_mistake_in_a_file_names_its_place(folder, text, message):
    (path := folder / "kvferry.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_settings({}, path)


SETTING_NAMES = Settings.__struct_fields__


@pytest.mark.parametrize("name", [*SETTING_NAMES, "TTL-s", "ttl", "timeout"])
def test_setting_below_quotas_table_is_rejected(folder, name):
    path = folder / "kvferry.toml"
    path.write_text(f'[quotas]\nbatch-jobs = "8MiB"\n\n{name} = 86400\n')
    with pytest.raises(SettingsError, match=rf"^{name} is below \[quotas\]"):
        load_settings({}, path)


def test_misplaced_token_is_not_printed(folder):
    path = folder / "kvferry.toml"
    path.write_text('[quotas]\ntoken = "hunter2"\n')
    with pytest.raises(SettingsError, match="token is below") as failure:
        load_settings({}, path)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('quotas = ["memory=1GiB"]', {"memory": GIB}),
        ('[quotas]\nstores = "1GiB"\nbatch = 8192', {"stores": GIB, "batch": 8192}),
        ('quotas = ["a=1GiB,b=2GiB", "c,d=1GiB"]', {"a": GIB, "b": 2 * GIB, "c,d": GIB}),
    ],
)
def test_quota_spellings(folder, text, expected):
    path = folder / "kvferry.toml"
    path.write_text(text)
    assert load_settings({}, path).quotas == expected


@pytest.mark.parametrize("name", ["store", "namespace", "first_tier"])
def test_client_setting_in_serve_config_is_rejected(folder, monkeypatch, name):
    path = folder / "kvferry.toml"
    path.write_text("")
    monkeypatch.setenv(f"KVFERRY_{name.upper()}", "tcp://127.0.0.1:1")
    load_settings({}, path)
    monkeypatch.delenv(f"KVFERRY_{name.upper()}")
    path.write_text(f'{name} = "tcp://127.0.0.1:1"')
    with pytest.raises(SettingsError, match=f"^{name} has no effect on `kvferry serve"):
        load_settings({}, path)


@pytest.mark.parametrize(("name", "prerequisite"), [("lm_allow", "lm"), ("resp_password", "resp")])
def test_guard_without_its_front_is_rejected_unless_from_environment(
    monkeypatch, name, prerequisite
):
    with pytest.raises(SettingsError, match=f"{name} has no effect without {prerequisite}"):
        load_settings({name: "10.0.0.0/8"})
    monkeypatch.setenv(f"KVFERRY_{name.upper()}", "10.0.0.0/8")
    assert getattr(load_settings({}), name)


def test_every_setting_has_an_interface():
    assert set(SETTING_NAMES) == CLIENT_SETTINGS | SERVE_SETTINGS


def test_only_misspelt_variables_are_logged(monkeypatch, caplog):
    kubernetes_suffixes = "PORT", "SERVICE_HOST", "STORE_PORT", "PORT_7470_TCP", "HTTP_PORT"
    for suffix in ("TTL", "STEP_STATS_DIR", "TIMEOUT_S", *kubernetes_suffixes):
        monkeypatch.setenv(f"KVFERRY_{suffix}", "60")
    load_settings({})
    load_settings({})
    assert caplog.messages == ["KVFERRY_TTL is ignored. Did you mean KVFERRY_TTL_S?"]

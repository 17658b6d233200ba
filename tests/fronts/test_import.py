"""tests/vllm/lmcache imports folders that LMCache itself wrote."""

import json
import os
import struct

import pytest

import kvferry
from kvferry import errors
from kvferry.fronts.lmcache.importing import import_folder
from kvferry.settings import KIB, MIB, Settings
from tests.support.fronts import GET, Lm, Resp, import_lmcache, serving


@pytest.fixture
def files(folder):
    (folder / "fs").mkdir()
    return folder / "fs"


def key_of(number):
    return f"org/model@1@0@{number:x}@uint8"


def path_of(files, number):
    return files / f"org-SEP-model@1@0@{number:x}@uint8.data"


def record_of(*sizes):
    groups = [struct.pack("<5i", 6, size, 0, 0, 0) for size in sizes]
    return struct.pack("<2i", sum(sizes), 1) + b"".join(groups)


def write_chunks(files, count, nbytes):
    for number in range(count):
        path_of(files, number).write_bytes(record_of(nbytes) + bytes([number]) * nbytes)
        os.utime(path_of(files, number), (1000 + number, 1000 + number))


def report_of(files, fronts, *flags):
    report = json.loads(import_lmcache(files, fronts.address, "--json", *flags).stdout)
    return report | {"skipped": {each["file"]: each["reason"] for each in report["skipped"]}}


def test_one_copy_serves_every_client_and_the_folder_is_untouched(fronts, files):
    write_chunks(files, 3, 1000)
    before = {path: tuple(path.stat()) for path in files.iterdir()}
    for _ in range(2):
        fronts.server.tiers.clear(None, print)
    assert import_lmcache(files, fronts.address).stdout == "Imported 3 files, 3 KiB.\n"
    assert {path: tuple(path.stat()) for path in files.iterdir()} == before
    assert fronts.memory("entries") == 3
    key, payload = key_of(2), b"\2" * 1000
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp, kvferry.connect(fronts.address) as store:
        assert lm.ask(GET, key) == (200, 1000, 1, 6, 1000, 0, 0, 0, 0)
        assert lm.file.read(1000) == resp.get(key) == resp.get(key + "kv_bytes") == payload
        assert resp.exists(key + "metadata")
        assert resp.get(key + "metadata") == record_of(1000)
        assert store.get([key]) == [None]


def test_an_imported_value_never_comes_back_after_a_write(fronts, files):
    write_chunks(files, 2, 10)
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp:
        lm.put(key_of(0), b"earlier")
        counts = [report_of(files, fronts) for _ in range(2)]
        assert [(each["imported_files"], each["present_files"]) for each in counts] == [
            (1, 1),
            (0, 2),
        ]
        assert (lm.get(key_of(0)), resp.get(key_of(0))) == (b"earlier", None)
        resp.put(key_of(1), b"later")
        assert resp.get(key_of(1)) == b"later"
        assert resp.ask(b"DEL", key_of(1).encode()) == b":1\r\n"
        assert resp.get(key_of(1)) is None


def test_what_only_resp_can_carry(fronts, files):
    path_of(files, 0).write_bytes(record_of(3, 2) + b"abcde")
    path_of(files, 1).write_bytes(bytes(100))
    (files / "org-SEP-model@0x01000100@0@00ff@salt.data").write_bytes(b"multiprocess")
    assert "pass --raw" in report_of(files, fronts)["skipped"][path_of(files, 1).name]
    fronts.server.tiers.clear(None, print)
    assert "Only --resp can serve 3 files" in import_lmcache(files, fronts.address, "--raw").stdout
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp:
        assert resp.get(key_of(0) + "metadata") == record_of(3, 2)
        assert resp.get(key_of(0) + "kv_bytes") == b"abcde"
        assert resp.get(key_of(1)) == bytes(100)
        assert resp.get("org/model@01000100@0@00ff@salt") == b"multiprocess"
        assert not resp.exists(key_of(1) + "metadata")
        assert not lm.exists(key_of(0))
        assert not lm.exists(key_of(1))


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_each_skipped_file_has_its_reason(fronts, files, flags):
    path_of(files, 0).write_bytes(record_of(9) + bytes(8))
    path_of(files, 1).write_bytes(record_of(9) + bytes(29))
    path_of(files, 2).touch()
    os.mkfifo(path_of(files, 3))
    path_of(files, 4).symlink_to("gone")
    path_of(files, 5).with_suffix(".tmp").write_bytes(record_of(1) + b"x")
    for name in ("notes.txt", "\x1b[2J\udcff.data"):
        (files / name).write_bytes(record_of(1) + b"x")
    (files / "tmp").mkdir()
    assert list(report_of(files, fronts, *flags)["skipped"].values()) == [
        "its name is not one of LMCache's keys",
        "it is not a .data file",
        "it is shorter than its record says",
        "it is longer than its record says",
        "it is empty",
        "it is not a regular file",
        "it is not a regular file",
        "its write never ended",
        "it is a folder",
    ]
    result = import_lmcache(files, fronts.address, *flags)
    assert (result.exit_code, fronts.memory("entries")) == (1, 0)
    assert "\n  '\\x1b[2J\\udcff.data'\n" in result.stdout


def test_files_that_change_meanwhile_are_skipped(fronts, files):
    write_chunks(files, 3, 10)

    def meddle(chosen):
        path_of(files, 0).unlink()
        path_of(files, 1).write_bytes(record_of(10) + bytes(9))
        return chosen

    report = import_folder(files, Settings(store=fronts.address), track=meddle)
    assert report.imported_files == 1
    assert list(report.skipped.values()) == [
        "it cannot be read: No such file or directory",
        "it changed during the import",
    ]


@pytest.mark.parametrize("nbytes", [100 * KIB, 128 * KIB - 28])
@pytest.mark.slow
def test_a_small_store_gets_the_newest_files_and_the_report_is_true(files, nbytes):
    write_chunks(files, 20, nbytes)
    path_of(files, 99).write_bytes(record_of(MIB) + bytes(MIB))
    with serving(memory="1MiB") as fronts, Lm(fronts.lm) as lm:
        report = report_of(files, fronts)
        served = [number for number in range(20) if lm.get(key_of(number))]
    assert served == list(range(20 - report["imported_files"], 20))
    assert len(served) == (MIB - 1) // (nbytes + 64)
    assert len(report["skipped"]) == 21 - len(served)
    assert all("no room" in reason for reason in report["skipped"].values())


@pytest.mark.slow
def test_the_disk_tier_takes_more_than_memory_holds(files, folder):
    write_chunks(files, 20, 100 * KIB)
    path_of(files, 99).write_bytes(record_of(MIB) + bytes(MIB))
    settings = {"memory": "1MiB", "disk": folder / "disk", "disk_size": "16MiB"}
    with serving(**settings) as fronts:
        (reason,) = report_of(files, fronts)["skipped"].values()
        assert "larger than the store's memory" in reason
    with serving(**settings) as fronts, Lm(fronts.lm) as lm:
        assert all(lm.get(key_of(number)) == bytes([number]) * 100 * KIB for number in range(20))


def test_a_missing_folder_or_store_is_named(files):
    with pytest.raises(errors.SettingsError, match="No such file"):
        import_lmcache(files / "absent")
    with pytest.raises(errors.PeerError, match="No store is running"):
        import_lmcache(files)

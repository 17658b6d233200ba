"""A disk directory, a bucket and etcd's records of the released commit are read whole."""

import contextlib
import json
import struct
import time
import zipfile
from unittest.mock import patch

import msgspec
import pytest
from blake3 import blake3
from etcd3gw.client import Etcd3Client

import kvferry
from benchmarks.etcd import Etcd
from benchmarks.processes import HOST
from kvferry.cluster.address import parse_cluster
from kvferry.cluster.etcd import Source
from kvferry.cluster.messages import Card, Mark
from kvferry.store.clock import Clock
from tests.formats.pinned import DATA_DIRECTORY, IS_RECORDING, load_pinned, load_pinned_bytes
from tests.support.cluster import NameServer, node_here
from tests.support.fronts import Lm, Resp, import_lmcache, serving

# The archives are dated in the past of any machine that runs the tests.
RECORDED_AT_S = 1_700_000_000
NODE_FILE = "kvferry-format-1.node"
CHUNK_KEY = "org/model@1@0@a@uint8"


def build_value(key, nbytes=300):
    """The period is prime, so that each 1 MiB checksum piece differs, yet the value compresses."""
    return (blake3(repr(key).encode()).digest(251) * (nbytes // 251 + 1))[:nbytes]


KEYS = "ascii", "ключ", b"\x00\xff", "long" * 50
# By namespace. None stands for an entry that was removed.
EXPECTED_ENTRIES = {
    "": {key: build_value(key) for key in KEYS}
    | {"empty": b"", "large": build_value("large", (1 << 20) + 5000)}
    | {"deleted": None, "replaced": b"second value", "before full clear": None},
    "tenant": {"ascii": b"the tenant's value", "deleted": b"deleted only in another namespace"},
    "cleared": {"before clear": None, "after clear": b"after"},
}


def write_entries(fronts, scratch_directory):
    def put_and_flush(namespace, entries):
        with kvferry.connect(fronts.address, namespace=namespace) as store:
            assert all(store.put(list(entries), list(entries.values())))
            store.flush()

    put_and_flush("", {"before full clear": b"removed"})
    fronts.server.tiers.clear(None, lambda: None)
    put_and_flush("", {"deleted": b"removed", "replaced": b"removed", "empty": b""})
    put_and_flush("cleared", {"before clear": b"removed"})
    with kvferry.connect(fronts.address) as store:
        assert all(store.delete(["deleted", "replaced"]))
    with kvferry.connect(fronts.address, namespace="cleared") as store:
        assert store.clear() == 1
    write_lmcache_entries(fronts, scratch_directory)
    for namespace, entries in EXPECTED_ENTRIES.items():
        put_and_flush(
            namespace, {key: value for key, value in entries.items() if value is not None}
        )


def build_lmcache_record(*group_sizes):
    groups = b"".join(struct.pack("<5i", 6, size, 0, 0, 0) for size in group_sizes)
    return struct.pack("<2i", sum(group_sizes), 1) + groups


def write_lmcache_entries(fronts, scratch_directory):
    chunk_directory = scratch_directory / "chunks"
    chunk_directory.mkdir()
    chunks = {
        "org-SEP-model@1@0@a@uint8.data": build_lmcache_record(5) + b"chunk",
        "org-SEP-model@1@0@b@uint8.data": build_lmcache_record(3, 3) + b"groups",
    }
    for name, content in chunks.items():
        (chunk_directory / name).write_bytes(content)
    assert import_lmcache(chunk_directory, fronts.address).stdout.startswith("Imported 2 files")
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp:
        for name, client in ("lm", lm), ("resp", resp):
            client.put("written once", f"{name} once".encode())
            client.put("overwritten", b"removed")
            client.put("overwritten", f"{name} twice".encode())


def assert_entries_are_served(fronts):
    for namespace, entries in EXPECTED_ENTRIES.items():
        with kvferry.connect(fronts.address, namespace=namespace) as store:
            assert dict(zip(entries, store.get(list(entries)), strict=True)) == entries
    with kvferry.connect(fronts.address) as store:
        assert store.ages(["ascii"]) == [pytest.approx(time.time() - RECORDED_AT_S, abs=600)]
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp:
        for name, client in ("lm", lm), ("resp", resp):
            assert client.get("written once") == f"{name} once".encode()
            assert client.get("overwritten") == f"{name} twice".encode()
            assert client.get(CHUNK_KEY) == b"chunk"
        assert resp.get(CHUNK_KEY + "metadata") == build_lmcache_record(5)
        assert resp.get("org/model@1@0@b@uint8kv_bytes") == b"groups"


def load_archive(name, record_files):
    """Return the archive's files by name. While recording, `record_files()` makes a missing one."""
    path = DATA_DIRECTORY / f"{name}.zip"
    if IS_RECORDING and not path.exists():
        offset_s = RECORDED_AT_S - time.monotonic()
        with patch.object(Clock, "now_s", lambda _: time.monotonic() + offset_s):
            files = record_files()
        with zipfile.ZipFile(path, "w") as archive:
            for file_name, content in sorted(files.items()):
                archive.writestr(zipfile.ZipInfo(file_name), content, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path) as archive:
        return {file_name: archive.read(file_name) for file_name in archive.namelist()}


def list_field_paths(fields, prefix=""):
    paths = set()
    for name, value in fields.items():
        paths.add(prefix + name)
        if isinstance(value, dict):
            paths |= list_field_paths(value, f"{prefix}{name}.")
    return paths


def assert_status_has_released_fields(fronts, name):
    paths = list_field_paths(fronts.server.status())
    assert set(load_pinned("stored", name, " ".join(sorted(paths))).split()) <= paths


@pytest.fixture
def disk_settings(folder):
    """The settings of a store whose directory is a copy of the released one."""

    def record_files():
        with serving(disk=str(folder / "recorded"), disk_size="64MiB") as fronts:
            write_entries(fronts, folder)
        return {path.name: path.read_bytes() for path in (folder / "recorded").iterdir()}

    directory = folder / "disk"
    directory.mkdir(mode=0o700)
    for name, content in load_archive("disk", record_files).items():
        (directory / name).write_bytes(content)
    return {"disk": str(directory), "disk_size": "64MiB"}


def test_released_disk_directory_is_served_whole(disk_settings):
    with serving(**disk_settings) as fronts:
        assert_status_has_released_fields(fronts, "status fields with a disk")
        assert_entries_are_served(fronts)
    with serving(**disk_settings) as fronts:  # the first start removed nothing
        assert_entries_are_served(fronts)


@pytest.mark.slow
def test_released_bucket_is_served_whole(bucket, folder):
    def record_files():
        with (
            # The packs of cleared entries stay, so that a reader must apply the clears.
            patch("kvferry.store.bucket.client.Bucket.remove"),
            serving(object_store=f"{bucket.address}/recorded") as fronts,
        ):
            write_entries(fronts, folder)
        paths = [each["path"] for each in bucket.whole.list("recorded").collect()]
        return {
            path.removeprefix("recorded/"): bytes(bucket.whole.get(path).bytes()) for path in paths
        }

    for path, content in load_archive("bucket", record_files).items():
        bucket.whole.put(path, content)
    with serving(object_store=bucket.address) as fronts:
        assert_status_has_released_fields(fronts, "status fields with a bucket")
        assert_entries_are_served(fronts)
    with serving(object_store=bucket.address) as fronts:  # the first start removed nothing
        assert_entries_are_served(fronts)


def test_released_node_file_keeps_the_node_id_and_applied_clears(folder):
    @contextlib.contextmanager
    def run_node(directory):
        with (
            NameServer([HOST]) as dns,
            node_here(
                dns.address, f"tcp://{HOST}:{dns.node_port}", disk=str(directory), disk_size="8MiB"
            ),
            kvferry.connect(dns.address) as store,
        ):
            yield store

    current_bytes = b""
    if IS_RECORDING:
        with run_node(folder / "recorded") as store:
            store.clear()
        current_bytes = (folder / "recorded" / NODE_FILE).read_bytes()
    released_bytes = load_pinned_bytes("stored", "node file", current_bytes)
    path = folder / "disk" / NODE_FILE
    path.parent.mkdir(mode=0o700)
    path.write_bytes(released_bytes)
    with run_node(path.parent):  # a node that cannot read the file writes a new id to it
        pass
    released_fields = msgspec.msgpack.decode(released_bytes)
    assert len(released_fields["marks"]) == 1
    assert msgspec.msgpack.decode(path.read_bytes()).items() >= released_fields.items()


@pytest.mark.slow
def test_etcd_keys_and_values_match_pinned_ones(folder):
    with (
        contextlib.closing(Etcd(folder).start()) as etcd,
        contextlib.closing(Source(parse_cluster(etcd.address("name")), 30.0)) as registry,
    ):
        registry.enrol("tcp://127.0.0.1:7000", Card(b"n" * 16, 1 << 30, 2))
        registry.record(Mark(b"o" * 16, 7, 9))
        registry.record(Mark(b"p" * 16, 8, None))
        pairs = Etcd3Client(HOST, etcd.port, api_path="/v3/").get_prefix("/kvferry/")
    records = {metadata["key"].decode(): json.loads(value) for value, metadata in pairs}
    assert records == load_pinned("stored", "etcd", records)

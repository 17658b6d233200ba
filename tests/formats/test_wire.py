"""Messages and records keep their released bytes. A field may be added if it has a default."""

import socket
import struct

import msgspec
import pytest
from blake3 import blake3

import kvferry.cache.rank
from kvferry import errors
from kvferry.cluster import messages as cluster
from kvferry.kv.layout import Cell, Layout, Plane, Shard
from kvferry.settings import load_settings
from kvferry.store import messages as store
from kvferry.store.server import StoreServer
from kvferry.telemetry.requests import OUTCOMES, RequestRecord
from kvferry.telemetry.step_counters import StepFile, Summary
from kvferry.transfer import protocol
from kvferry.transfer.address import parse_address
from kvferry.transfer.pull import Selection
from kvferry.transfer.region import Description
from tests.formats.pinned import load_pinned, load_pinned_bytes

HEADER = struct.Struct("<4sI")
ID, OTHER_ID = bytes(range(16)), bytes(range(16, 32))
KEYS = store.pack_keys(store.namespace_id("tenant"), ["ab", b"\xff", "é"])
MARKS = cluster.Mark(ID, 7, 9), cluster.Mark(OTHER_ID, 8, None)
SHARD = Shard((2,), 4, 3)
LAYOUT = Layout(SHARD, (Plane(2, Cell("float16", 2, (8,)), (2,), 768, 256, 16),), 5, 16, True, "e")
REQUEST_RECORD = RequestRecord(
    requests=2, tokens={"disk": 3}, lookup_s=0.25, load_s=0.5, failed_hand_offs={"error": 1}
)
# No field has its default value, or a renamed field would still decode to an equal message.
MESSAGES = [
    protocol.Hello(1, 2, ID, True),
    protocol.Challenge(1, ID, False, True),
    protocol.Proof(b"proof"),
    protocol.Welcome(b"proof", "name", ID, ("shm", "tcp"), 4096, OTHER_ID),
    protocol.Done(),
    protocol.Failure("LimitError", "text"),
    protocol.Working(),
    protocol.Claim(ID, b"subject"),
    protocol.Grant(b"region", b"blocks", 33, 2),
    protocol.Await(ID, 2),
    protocol.Ready(3),
    protocol.Map(ID),
    protocol.Export(ID),
    protocol.Exported(bytes(range(64))),
    protocol.Expose(ID, b"selection", 1000),
    protocol.Exposure("name", b"metadata", 1, b"spans"),
    protocol.Fetch(ID, 1000),
    protocol.Read(ID, b"selection", 1000, 1, 2, True),
    protocol.Write(ID, 1000, 1, 2, True),
    protocol.Finish(ID),
    protocol.Renew(ID),
    protocol.Release(ID),
    protocol.Heartbeat([ID], [OTHER_ID]),
    protocol.Pulse([ID]),
    store.Contains(KEYS, True),
    store.Whereabouts(KEYS, True),
    store.Delete(KEYS),
    store.Flags(b"flags", b"stamp"),
    store.Lookup(KEYS, b"ranges"),
    store.Reserve(KEYS, b"sizes", True, store.pack_keys(1, ["first"])),
    store.Leased(ID, 30.0, b"sizes", b"spans", b"later", b"mark"),
    store.Commit(ID, b"stamp"),
    store.Ages(KEYS),
    store.Times(b"seconds"),
    store.Flush(b"mark"),
    store.Clear(9),
    store.Cleared(3),
    store.Announce("name", "cma", True),
    store.Tally(ID, REQUEST_RECORD),
    store.Inquire(),
    store.Report({"pid": 1}),
    cluster.Meet("name", MARKS),
    cluster.Met(cluster.Card(ID, 1 << 30, 2), MARKS, 3, OTHER_ID, 11),
]
RECORDS = {
    "region": (msgspec.msgpack, Description(LAYOUT, (4096,), (ID,), (64,), True)),
    "selection": (msgspec.msgpack, Selection(SHARD, b"positions", 5)),
    "step file": (
        msgspec.json,
        StepFile("worker", {"step_ms": Summary(2, 4.0, 2.0, 1.0, 2.5, 3.0, [(1.0, 1), (3.0, 1)])}),
    ),
}


def get_tag(message):
    return message.__struct_config__.tag


def list_subclasses(base):
    subclasses = set()
    for subclass in base.__subclasses__():
        subclasses |= {subclass} | list_subclasses(subclass)
    return {subclass for subclass in subclasses if subclass.__module__.startswith("kvferry.")}


def remove_added_fields(current, released):
    """Return `current` without the map keys that `released` lacks, at any depth."""
    if not isinstance(current, dict) or not isinstance(released, dict):
        return current
    return {
        name: remove_added_fields(value, released[name])
        for name, value in current.items()
        if name in released
    }


def assert_encodes_as_released(codec, current_bytes, released_bytes):
    fields = remove_added_fields(codec.decode(current_bytes), codec.decode(released_bytes))
    assert codec.encode(fields) == released_bytes


def test_every_message_class_has_an_example():
    assert set(map(type, MESSAGES)) == list_subclasses(protocol.Message)


@pytest.mark.parametrize("message", MESSAGES, ids=get_tag)
def test_message_matches_pinned_frame(message):
    frame = bytes(protocol.encode_frame(message))
    released_frame = load_pinned_bytes("wire", get_tag(message), frame)
    for each_frame in frame, released_frame:
        assert HEADER.unpack_from(each_frame) == (b"KVFY", len(each_frame) - HEADER.size)
    released_body = released_frame[HEADER.size :]
    assert protocol.decode(released_body, type(message)) == message
    assert_encodes_as_released(msgspec.msgpack, frame[HEADER.size :], released_body)


@pytest.mark.parametrize("name", RECORDS)
def test_record_matches_pinned_bytes(name):
    codec, record = RECORDS[name]
    released_bytes = load_pinned_bytes("records", name, codec.encode(record))
    assert codec.decode(released_bytes, type=type(record)) == record
    assert_encodes_as_released(codec, codec.encode(record), released_bytes)


def test_released_error_names_round_trip():
    classes = {errors.KVFerryError} | list_subclasses(errors.KVFerryError)
    names = sorted(each.__name__ for each in classes if each.__module__ == errors.__name__)
    for name in load_pinned("records", "error names", names):
        failure = protocol.Failure(name, "text")
        assert protocol.failure_of(protocol.error_of(failure)) == failure


def test_released_outcomes_still_decode():
    tokens = dict.fromkeys(load_pinned("records", "outcomes", OUTCOMES), 1)
    assert msgspec.convert({"tokens": tokens}, RequestRecord).tokens == tokens


def test_entry_status_codes_are_unchanged():
    codes = store.UNSEEN, store.EVICTED, store.DAMAGED, store.ON_DISK, store.IN_MEMORY
    assert (*codes, store.IN_BUCKET) == (0, 1, 2, 3, 4, 5)


def test_documented_logger_name_is_unchanged():
    assert kvferry.cache.rank.logger.name == "kvferry.cache.rank"


def test_client_written_from_the_specification_authenticates():
    def exchange(**fields):
        body = msgspec.msgpack.encode(fields)
        connection.sendall(HEADER.pack(b"KVFY", len(body)) + body)
        _, length = HEADER.unpack(connection.recv(HEADER.size, socket.MSG_WAITALL))
        return msgspec.msgpack.decode(connection.recv(length, socket.MSG_WAITALL))

    def sign_transcript(purpose):
        key = blake3(token.encode(), derive_key_context=f"kvferry 1 {purpose}").digest()
        transcript = [1, 1, ID, False, 1, challenge["nonce"], False]
        return blake3(msgspec.msgpack.encode(transcript), key=key).digest(16)

    token = "token-of-the-format-tests"
    settings = load_settings({"memory": "4MiB", "token": token})
    with StoreServer([parse_address("tcp://127.0.0.1:0")], settings) as server:
        port = int(server.addresses[0].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            challenge = exchange(type="Hello", oldest_version=1, newest_version=1, nonce=ID)
            welcome = exchange(type="Proof", proof=sign_transcript("client proof"))
    assert welcome["proof"] == sign_transcript("server proof")

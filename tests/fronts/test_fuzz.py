"""Damaged input for each parser that we wrote, sent to this test's own store.

The fixture in conftest.py fails a test on any internal error. FUZZ_EXAMPLES makes a run longer.
"""

import contextlib
import os
import socket
import struct

import hiredis
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvferry
from kvferry import errors
from kvferry.fronts.lmcache import RemoteMetadata
from kvferry.fronts.lmcache.folder import SkippedError, leading_record
from kvferry.fronts.resp.requests import Request
from kvferry.fronts.wire import Wire, cut, scatter
from kvferry.settings import Settings
from kvferry.store import messages
from kvferry.transfer import handshake, protocol
from kvferry.transfer.address import parse_address
from kvferry.transfer.channel import Channel
from kvferry.transfer.ticket import Ticket, read_ticket, write_ticket
from tests.support.fronts import EXIST, GET, Lm, Raw, lm_put, lm_request, resp_request, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "300")))

EDGES = [0, 1, -1, 64, 255, 1 << 20, 1 << 24, (1 << 31) - 1, -(1 << 31)]
WIDE_EDGES = [*EDGES, 1 << 40, 1 << 62, (1 << 63) - 1, -(1 << 63)]
NOISE = st.one_of(
    st.binary(max_size=4),
    st.sampled_from(
        [b"\r\n", b"$", b"*", *(b"%d" % edge for edge in WIDE_EDGES)]
        + [struct.pack("<i", edge) for edge in EDGES]
    ),
)


@st.composite
def damaged(draw, sound):
    data = bytearray(draw(sound))
    for _ in range(draw(st.integers(0, 3))):
        start, noise = draw(st.integers(0, len(data))), draw(NOISE)
        data[start : start + draw(st.sampled_from([len(noise), len(noise), 0, 1, 1000]))] = noise
    return bytes(data)


def streams(*requests):
    return damaged(st.lists(st.one_of(requests), min_size=1, max_size=5).map(b"".join))


@pytest.fixture(scope="module")
def target():
    with serving(memory="4MiB", resp_password="p") as fronts:
        yield fronts


def assert_unharmed(fronts):
    eventually(lambda: fronts.memory("pinned_bytes") == 0)
    with Lm(fronts.lm) as client:
        client.put("canary", value := os.urandom(100))
        assert client.get("canary") == value


def exchange(address, data):
    with Raw(address) as client:
        with contextlib.suppress(OSError):  # it may have been dropped already
            client.send(data)
            client.socket.shutdown(socket.SHUT_WR)
        return client.rest()


KEYS, VALUES = st.sampled_from(["a", "b", "ametadata", "akv_bytes"]), st.binary(max_size=40)
WORDS = st.sampled_from(b"GET SET DEL EXISTS HELLO AUTH CLIENT SETNAME SELECT PING 3 p a".split())
RESP_STREAMS = streams(
    st.builds(lambda key, value: resp_request(b"SET", key.encode(), value), KEYS, VALUES),
    st.lists(WORDS | VALUES, max_size=6).map(lambda words: resp_request(*words)),
)
RECORDS = st.builds(
    lambda sizes: RemoteMetadata(sum(sizes), zip(sizes), ["uint8"] * len(sizes), 1).serialize(),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
)


@fuzz
@given(
    streams(
        st.builds(lm_put, KEYS, VALUES), st.builds(lm_request, st.sampled_from([GET, EXIST]), KEYS)
    )
)
def test_lm_replies_stay_well_formed(target, data):
    replies = exchange(target.lm, data)
    while replies:
        code, length = struct.unpack_from("<2i", replies)
        assert code in (200, 400)
        assert len(replies) >= 36 + length
        replies = replies[36 + length :]
    assert_unharmed(target)


@fuzz
@given(st.booleans(), RESP_STREAMS)
def test_resp_replies_stay_well_formed(target, logs_in, data):
    reader = hiredis.Reader()
    reader.feed(exchange(target.resp, resp_request(b"AUTH", b"p") * logs_in + data))
    while reader.gets() is not False:
        pass
    assert not reader.has_data()
    assert_unharmed(target)


@fuzz
@given(RESP_STREAMS)
def test_what_we_accept_as_a_request_hiredis_reads_alike(data):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        try:
            request = Request(Wire(Channel(near, "fuzz", 5)))
            name, words = request.name, request.words()
        except (errors.ProtocolError, ConnectionResetError):
            return
    head, _, _ = data.partition(b"\r\n")
    # hiredis takes neither a bare command nor a number with leading zeros.
    if head.startswith(b"*") and not any(
        mark + b"0" in data.replace(b"0\r", b"") for mark in (b"*", b"$")
    ):
        reader = hiredis.Reader()
        reader.feed(data)
        first, *others = reader.gets() or [b""]
        assert (name, words) == (first.upper(), others)


@fuzz
@given(st.lists(st.binary(max_size=9)), st.lists(st.integers(0, 40)), st.data())
def test_streams_are_cut_and_copied_exactly(parts, edges, data):
    whole = b"".join(parts)
    copy, edges = memoryview(bytearray(len(whole))), sorted(edges)
    views = [copy[start:stop] for start, stop in zip([0, *edges], [*edges, None], strict=True)]
    scatter(parts, views)
    start, stop = (data.draw(st.integers(0, len(whole))) for _ in range(2))
    assert copy == whole
    assert b"".join(cut(views, start, stop)) == whole[start:stop]


@fuzz
@given(damaged(RECORDS), st.integers(0, 60))
def test_a_record_is_refused_or_sound(record, payload_bytes):
    with contextlib.suppress(errors.LayoutError):
        metadata = RemoteMetadata.deserialize(record)
        assert RemoteMetadata.deserialize(metadata.serialize()) == metadata
    with contextlib.suppress(SkippedError):
        if found := leading_record(record, file_bytes := len(record) + payload_bytes):
            assert RemoteMetadata.deserialize(found).length == file_bytes - len(found)


@fuzz
@given(damaged(st.just(write_ticket(Ticket(("unix://@a",), bytes(16), bytes(16), 1), ()).encode())))
def test_a_ticket_is_refused_or_sound(text):
    with contextlib.suppress(errors.TicketError):
        ticket = read_ticket(text.decode("latin-1"), ())
        assert read_ticket(write_ticket(ticket, ()), ()) == ticket


NUMBERS = st.lists(st.sampled_from(WIDE_EDGES) | st.integers(0, 300), max_size=4).map(
    lambda numbers: np.array(numbers, "<i8").tobytes()
)
NATIVE_KEYS = st.lists(KEYS, max_size=3).map(lambda keys: messages.pack_keys(0, keys))
ANY_KEYS = NATIVE_KEYS | st.builds(messages.Keys, st.just(0), st.binary(max_size=3), VALUES)
LEASE = b"the latest lease"
LANES = st.sampled_from(WIDE_EDGES), st.integers(0, 3), st.integers(1, 4)


def reserving(sizes):
    keys = messages.pack_keys(0, list(map(str, sizes)))
    return messages.Reserve(keys, np.array(sizes, "<i8").tobytes(), True)


NATIVE_REQUESTS = st.one_of(
    st.lists(st.sampled_from(WIDE_EDGES), max_size=3).map(reserving),
    st.builds(messages.Reserve, ANY_KEYS, NUMBERS, st.booleans(), st.none() | ANY_KEYS),
    st.builds(messages.Lookup, ANY_KEYS, st.none() | NUMBERS),
    st.builds(messages.Contains, ANY_KEYS, st.booleans()),
    *(st.builds(kind, ANY_KEYS) for kind in (messages.Delete, messages.Ages)),
    *(
        st.just(kind(LEASE))
        for kind in (messages.Commit, protocol.Finish, protocol.Renew, protocol.Release)
    ),
    st.builds(protocol.Read, st.just(LEASE), NUMBERS, *LANES),
    st.builds(protocol.Write, st.just(LEASE), *LANES),
    st.builds(messages.Flush, VALUES),
    st.just(protocol.Heartbeat([LEASE], [LEASE])),
)


@fuzz
@given(st.lists(NATIVE_REQUESTS, min_size=1, max_size=5), st.data())
def test_each_native_request_gets_an_answer(target, requests, data):
    """Hostile fields in sound frames, and then damage to the last frame itself."""
    replies = tuple(protocol.Message.__subclasses__())
    channel, _ = handshake.dial(parse_address(target.address), Settings(timeout_s=20))
    with contextlib.closing(channel):
        lease = bytes(16)
        for request in requests:
            frame = protocol.encode_frame(request).replace(LEASE, lease)
            channel.socket.sendall(frame)
            # An internal error would close the connection with no answer, which raises here.
            reply = channel.receive(*replies)
            lease = getattr(reply, "lease", lease)
            is_stream = isinstance(request, protocol.Read | protocol.Write)
            if is_stream or getattr(reply, "error", "") == "ProtocolError":
                break
        with contextlib.suppress(OSError):
            channel.socket.sendall(data.draw(damaged(st.just(frame))))
            channel.socket.shutdown(socket.SHUT_WR)
            while channel.socket.recv(1 << 20):
                pass
    assert_unharmed(target)


@fuzz
@given(
    damaged(
        st.just(
            protocol.encode_frame(protocol.Hello(1, 1, bytes(16)))
            + protocol.encode_frame(protocol.Proof(b""))
        )
    )
)
def test_a_damaged_handshake_harms_no_other_client(target, data):
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(ConnectionError):
        client.settimeout(20)
        client.connect(parse_address(target.address).resolve()[0][1])
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        while client.recv(1 << 20):
            pass
    with kvferry.connect(target.address) as store:
        assert store.contains(["never put"]) == [False]

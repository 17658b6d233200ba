"""The network is not trusted. Everything here is sent to this test's own agents."""

import contextlib
import grp
import os
import socket
import stat
import time

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvferry
from kvferry import errors
from kvferry.kv import Shard
from kvferry.settings import MIB, load_settings
from kvferry.transfer import handshake, protocol, server
from kvferry.transfer.address import parse_address
from kvferry.transfer.channel import Channel
from kvferry.transfer.protocol import HEADER, MAGIC, Claim, Done, Grant, Hello, Map, Read, Write
from kvferry.transfer.pull import Selection
from kvferry.transfer.region import Description, Encoded
from kvferry.transfer.ticket import read_ticket, write_ticket
from tests.support.agents import LOOPBACK, random_pages
from tests.support.waiting import eventually

TOKEN = "a secret for tests"


class Owner:
    def __init__(self, agent):
        self.agent, self.pages = agent, random_pages(agent, (4, 64))
        self.region = agent.register(self.pages)
        self.offer = agent.offer(self.region, [1, 2], ttl_s=600)
        self.ticket = read_ticket(self.offer.ticket, (TOKEN,))
        self.address = parse_address(agent.addresses[-1])

    def dial(self, token=TOKEN):
        return contextlib.closing(handshake.dial(self.address, load_settings({"token": token}))[0])

    def stranger(self):
        return contextlib.closing(Channel(socket.create_connection(self.address), "owner", 10))

    def pull(self, **settings):
        target = np.zeros((1, 64), np.uint8)
        with kvferry.Agent(**{"token": TOKEN, "links": "tcp"} | settings) as reader:
            reader.pull(
                self.agent.offer(self.region, [3]).ticket, reader.register(target), [0]
            ).wait()
        return np.array_equal(target[0], self.pages[3])


@pytest.fixture(scope="module")
def owner():
    with kvferry.Agent(listen=LOOPBACK, token=TOKEN, timeout_s=1) as agent:
        yield Owner(agent)


def test_by_default_no_port_is_open():
    def ports():
        return {each.laddr for each in psutil.Process().net_connections("inet")}

    before = ports()
    with kvferry.Agent(), kvferry.connect():
        assert ports() <= before


def test_a_socket_file_is_private_unless_a_group_is_named(address, folder):
    for group, mode in ((None, 0o600), (grp.getgrgid(os.getegid()).gr_name, 0o660)):
        with kvferry.Agent(listen=address, socket_group=group):
            assert stat.S_IMODE((folder / "test.sock").stat().st_mode) == mode
    with pytest.raises(errors.SettingsError, match="no-such-group"):
        kvferry.Agent(listen=address, socket_group="no-such-group")
    assert not list(folder.iterdir())


def test_the_private_socket_refuses_other_users(owner, monkeypatch):
    monkeypatch.setattr(handshake, "peer_credentials", lambda _: (1, os.geteuid() + 1))
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(parse_address(owner.agent.addresses[0]).resolve()[0][1])
        with pytest.raises(errors.AuthError, match="only its own user"):
            Channel(sock, "owner", 10).call(Hello(1, 1, bytes(16)), protocol.Challenge)


def test_listening_beyond_loopback_needs_a_token():
    with pytest.raises(errors.SettingsError, match="KVFERRY_TOKEN"):
        kvferry.Agent(listen="tcp://0.0.0.0:0")


def test_a_wrong_or_missing_token_is_refused(owner):
    for token in ("wrong", None):
        with pytest.raises(errors.AuthError, match="KVFERRY_TOKEN"):
            owner.dial(token)
        with pytest.raises(errors.TicketError, match="KVFERRY_TOKEN"):
            owner.pull(token=token)
    assert owner.pull()


@pytest.mark.parametrize(
    ("theirs", "works"),
    [(["old"], True), (["new"], True), (["newer", "new"], True), (["other", "another"], False)],
)
def test_during_a_rotation_either_token_will_do_in_both_directions(theirs, works):
    def pull(owning, reading):
        settings = [
            dict(zip(["token", "old_token"], each, strict=False)) for each in (owning, reading)
        ]
        with (
            kvferry.Agent(listen=LOOPBACK, links="tcp", **settings[0]) as owner,
            kvferry.Agent(links="tcp", **settings[1]) as reader,
        ):
            with contextlib.nullcontext() if works else pytest.raises(errors.AuthError):
                handshake.dial(parse_address(owner.addresses[0]), reader.settings)[0].close()
            offer = owner.offer(owner.register(random_pages(owner, (1, 8))), [0])
            with contextlib.nullcontext() if works else pytest.raises(errors.TicketError):
                reader.pull(offer.ticket, reader.register(np.zeros((1, 8), "u1")), [0]).wait()

    pull(["new", "old"], theirs)
    pull(theirs, ["new", "old"])


def test_the_token_is_never_sent_and_a_proof_works_once(owner, monkeypatch):
    sent, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda *args: (sent.append(args[1]), send(*args)))
    with owner.dial():
        hello, _, proof, _ = sent
    assert TOKEN.encode() not in b"".join(map(protocol.encode_frame, sent))
    with owner.stranger() as channel:
        channel.call(hello, protocol.Challenge)
        with pytest.raises(errors.AuthError):
            channel.call(proof, protocol.Welcome)


def test_a_server_must_prove_the_token_too(owner, monkeypatch):
    real = protocol.encode_frame

    def without_proof(message):
        is_welcome = isinstance(message, protocol.Welcome)
        return real(msgspec.structs.replace(message, proof=bytes(16)) if is_welcome else message)

    monkeypatch.setattr(protocol, "encode_frame", without_proof)
    with pytest.raises(errors.AuthError, match="did not prove"):
        owner.dial()


def test_a_ticket_cannot_be_redirected(owner):
    elsewhere = msgspec.structs.replace(owner.ticket, addresses=("tcp://127.0.0.1:1",))
    unsigned = write_ticket(elsewhere, ())
    for forged in (unsigned, f"{unsigned}.{owner.offer.ticket.rpartition('.')[2]}"):
        with pytest.raises(errors.TicketError, match="altered"):
            owner.agent.release(forged)


def test_versions_are_negotiated(owner):
    with owner.stranger() as channel:
        assert channel.call(Hello(1, 9, bytes(16)), protocol.Challenge).version == 1
    with owner.stranger() as channel, pytest.raises(errors.ProtocolError, match="Upgrade"):
        channel.call(Hello(2, 9, bytes(16)), protocol.Challenge)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"GET / HT", errors.ProtocolError),
        (HEADER.pack(MAGIC, 2000), errors.LimitError),
        (HEADER.pack(MAGIC, 0), errors.ProtocolError),
        (protocol.encode_frame(Claim(bytes(16), b"")), errors.ProtocolError),
        (HEADER.pack(MAGIC, 50) + b"half", errors.PeerTimeoutError),
    ],
)
def test_strangers_are_turned_away(owner, data, error):
    with owner.stranger() as channel:
        channel.socket.sendall(data)
        assert owner.pull()
        with pytest.raises(error):
            channel.expect(Done)
        assert channel.socket.recv(1) == b""


def test_announced_lengths_take_no_memory(owner):
    before = psutil.Process().memory_info().rss
    with contextlib.ExitStack() as channels:
        for _ in range(20):
            channel = channels.enter_context(owner.dial())
            channel.socket.sendall(HEADER.pack(MAGIC, protocol.MAX_FRAME_BYTES))
        time.sleep(0.2)
        assert psutil.Process().memory_info().rss - before < 50 * MIB
        assert owner.pull()
    with owner.dial() as channel:
        channel.socket.sendall(HEADER.pack(MAGIC, protocol.MAX_FRAME_BYTES + 1))
        with pytest.raises(errors.LimitError):
            channel.expect(Done)


def test_strangers_cannot_take_every_connection(owner, monkeypatch):
    monkeypatch.setattr(server, "MAX_HANDSHAKES", 3)
    with contextlib.ExitStack() as channels:
        *_, refused = [channels.enter_context(owner.stranger()) for _ in range(4)]
        with pytest.raises(errors.LimitError, match="too many"):
            refused.expect(Done)
        assert owner.pull(links="shm")
    eventually(lambda: not any(owner.agent._server._handshakes.values()))


def selection(positions=None, skip=0, shard=Shard((0,), 0, 1)):  # noqa: B008
    packed = None if positions is None else np.array(positions, np.int64).tobytes()
    return msgspec.msgpack.encode(Selection(shard, packed, skip))


@pytest.mark.parametrize(
    "request_for",
    [
        lambda _: Read(bytes(16), selection(), 128, 0, 1),
        lambda lease: Read(lease, selection(), 129, 0, 1),
        lambda lease: Read(lease, selection(), 128, 3, 2),
        lambda lease: Read(lease, selection([2]), 64, 0, 1),
        lambda lease: Read(lease, selection([-1]), 64, 0, 1),
        lambda lease: Read(lease, selection([0] * 9), 576, 0, 1),
        lambda lease: Read(lease, selection(skip=-1), 192, 0, 1),
        lambda lease: Read(lease, selection(shard=Shard((0,), 1, 1)), 128, 0, 1),
        lambda lease: Read(lease, selection(shard=Shard((0, 1), 0, 1)), 256, 0, 1),
        lambda lease: Read(lease, b"\x91" * 5000, 128, 0, 1),
        lambda lease: Write(lease, 128, 0, 1),
    ],
)
def test_a_peer_gets_only_what_its_lease_covers(owner, request_for):
    with owner.dial() as channel, pytest.raises(errors.KVFerryError) as refusal:
        channel.call(request_for(owner.ticket.lease), Done)
    assert "Lost" not in str(refusal.value)
    assert owner.pull()


def test_over_tcp_no_address_or_descriptor_is_given_out(owner):
    with owner.dial() as channel:
        region = protocol.decode(
            channel.call(Claim(owner.ticket.lease, b""), Grant).region, Description
        )
        assert region == Description(owner.region.layout)
        with pytest.raises(errors.LinkError):
            channel.call(Map(owner.region.arenas[0].id), Done)


@settings(max_examples=200)
@given(st.data())
def test_damaged_requests_never_cause_an_internal_error(owner, data):
    request = Read(owner.ticket.lease, selection([1, 0]), 128, 0, 1)
    frame = protocol.encode_frame(request)
    for _ in range(data.draw(st.integers(1, 3))):
        frame[data.draw(st.integers(HEADER.size, len(frame) - 1))] = data.draw(st.integers(0, 255))
    with owner.dial() as channel:
        channel.socket.sendall(frame)
        # An internal error would close the connection with no answer, which raises here.
        assert channel.receive(Done, protocol.Failure)


@pytest.mark.parametrize(
    "lie",
    [
        lambda region: {"offsets": (1 << 40,)},
        lambda region: {"offsets": (4096 - 100,)},
        lambda region: {"offsets": ()},
        lambda region: {"layout": with_stride(region.layout, -4096)},
    ],
)
def test_an_owners_numbers_are_not_used_as_pointers(lie):
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        region = owner.register(random_pages(owner, (4, 64)))
        truth = protocol.decode(region.description.local, Description)
        told = msgspec.msgpack.encode(msgspec.structs.replace(truth, **lie(truth)))
        region.description = Encoded(told, told)
        target = np.zeros((1, 64), np.uint8)
        with pytest.raises((errors.ProtocolError, errors.LayoutError)):
            reader.pull(owner.offer(region, [1]).ticket, reader.register(target), [0]).wait()
        assert not target.any()


def with_stride(layout, stride):
    plane = msgspec.structs.replace(layout.planes[0], block_stride=stride)
    return msgspec.structs.replace(layout, planes=(plane,))

"""Pages that are sent by reference: the reader copies them later than the owner's send returns."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

from kvferry.errors import LeaseEndedError
from kvferry.transfer.links import tcp
from tests.support.agents import Gate, random_bytes

SMALL_POOL = 4, 1 << 16  # a Unix socket holds it all, so the owner's send can end first


@pytest.mark.parametrize("link", ["tcp-unix"])
def test_a_late_reader_keeps_nothing_of_the_blocks_next_use(agents, monkeypatch):
    owner, reader = agents
    source, target = np.ones(SMALL_POOL, np.uint8), np.zeros(SMALL_POOL, np.uint8)
    sent = Gate().after(monkeypatch, tcp, "send")
    received = Gate().after(monkeypatch, tcp, "receive")
    receiving = Gate().before(monkeypatch, tcp, "receive")
    offer = owner.offer(owner.register(source), range(4))
    transfer = reader.pull(offer.ticket, reader.register(target), range(4))
    sent.await_arrival()
    sent.open()
    receiving.await_arrival()
    offer.cancel()
    assert offer.wait(10) == "revoked"
    source[:] = 2
    receiving.open()
    received.await_arrival()
    assert (target == 2).all()  # so they did go by reference
    received.open()
    with pytest.raises(LeaseEndedError):
        transfer.wait(10)
    assert not target.any()


@pytest.mark.parametrize("link", ["tcp-unix"])
def test_without_a_pipe_the_bytes_are_copied(agents):
    owner, reader = agents
    source, target = random_bytes(SMALL_POOL), np.zeros(SMALL_POOL, np.uint8)
    offered, wanted = owner.register(source), reader.register(target)
    reader.pull(owner.offer(offered, [0]).ticket, wanted, [0]).wait()  # which connects
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        reader.pull(owner.offer(offered, range(4)).ticket, wanted, range(4)).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(target, source)


SPLICE_TO_NOBODY = """
import signal, socket, numpy as np
from kvferry.errors import PeerError
from kvferry.transfer.channel import Channel
from kvferry.transfer.links import tcp

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
ours, theirs = socket.socketpair()
theirs.close()
data = np.ones(1 << 20, np.uint8)
try:
    tcp.send([Channel(ours, "it", 5)], np.array([[data.ctypes.data, len(data)]]), [(0, len(data))])
except PeerError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_lost_reader_does_not_kill_a_program_that_dies_of_sigpipe():
    assert "Broken pipe" in subprocess.check_output(
        [sys.executable, "-c", SPLICE_TO_NOBODY], text=True
    )

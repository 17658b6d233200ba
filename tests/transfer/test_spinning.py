import socket
from contextlib import closing

from kvferry.transfer.channel import Channel
from kvferry.transfer.protocol import Done


def test_a_channel_stops_spinning_while_replies_come_late_and_then_resumes(monkeypatch):
    def spins_in(calls, *, is_late):
        spun = []
        for _ in range(calls):
            looks = []
            monkeypatch.setattr(ours, "is_open_and_quiet", lambda: looks.append(1) or is_late)  # noqa: B023
            theirs.send(Done())
            ours.expect(Done)
            spun.append(bool(looks))
        return sum(spun)

    ours, theirs = (Channel(end, "the peer", 5) for end in socket.socketpair())
    with closing(ours), closing(theirs):
        ours.poll_s = 1e-4
        assert spins_in(1, is_late=True) + spins_in(10, is_late=False) == 11
        assert spins_in(200, is_late=True) < 10
        spins_in(100, is_late=False)
        assert spins_in(10, is_late=False) == 10

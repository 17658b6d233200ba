import asyncio
import threading
import time
import weakref

import numpy as np
import pytest

import kvferry
from kvferry.errors import LeaseEndedError, TransferCancelledError
from kvferry.transfer import borrowing
from kvferry.transfer.protocol import Finish
from kvferry.transfer.ticket import Ticket, write_ticket
from tests.support.agents import Gate, random_pages
from tests.support.remote import RemoteAgent, spawn
from tests.support.waiting import eventually, freeze


class Scene:
    def __init__(self, owner, reader):
        self.owner, self.reader = owner, reader
        self.source, self.target = random_pages(owner, (4, 64)), np.zeros((4, 64), np.uint8)
        self.offered, self.wanted = owner.register(self.source), reader.register(self.target)

    def offer(self, **options):
        return self.owner.offer(self.offered, [1], **options)

    def pull(self, offer):
        return self.reader.pull(offer.ticket, self.wanted, [0])


@pytest.fixture
def scene(local_agents):
    return Scene(*local_agents)


@pytest.mark.parametrize("outcome", ["pulled", "released", "expired", "revoked"])
def test_each_ending_frees_the_blocks_and_spends_the_ticket(scene, outcome):
    offer = scene.offer(ttl_s=0.05 if outcome == "expired" else 60)
    if outcome == "pulled":
        scene.pull(offer).wait()
    elif outcome == "released":
        scene.reader.release(offer.ticket)
    elif outcome == "revoked":
        offer.cancel()
    assert offer.wait(10) == outcome
    with pytest.raises(LeaseEndedError, match=outcome):
        scene.pull(offer).wait()
    with pytest.raises(LeaseEndedError, match=outcome):
        scene.reader.renew(offer.ticket)
    scene.reader.release(offer.ticket)
    offer.cancel()
    assert offer.wait() == outcome


def test_an_offer_waits_for_all_its_readers(scene):
    offer = scene.offer(readers=2)
    scene.pull(offer).wait()
    with pytest.raises(TimeoutError):
        offer.wait(0.05)
    scene.pull(offer).wait()
    assert offer.wait(10) == "pulled"


@pytest.mark.slow
def test_renewal_outlasts_the_duration(scene):
    offer = scene.offer(ttl_s=1)
    for _ in range(15):
        time.sleep(0.1)
        scene.reader.renew(offer.ticket)
    assert not offer.done()
    assert offer.wait(10) == "expired"


@pytest.mark.parametrize("clock_skew_s", [-1000, 1e6])
@pytest.mark.slow
def test_a_slow_reader_keeps_its_lease_and_a_frozen_one_loses_it(scene, clock_skew_s):
    with spawn(RemoteAgent, {}, (4, 64), clock_skew_s) as reader:
        offer = scene.offer(ttl_s=0.8)
        reader.pull_until_copy(offer.ticket, [0])
        time.sleep(1.2)
        assert not offer.done()
        frozen = freeze(reader.process)
        assert offer.wait(10) == "expired"
        frozen.resume()
        with pytest.raises(kvferry.KVFerryError, match="expired"):
            reader.finish_pull()


def test_queued_pulls_keep_their_leases_and_can_be_cancelled(scene, monkeypatch):
    go, read = threading.Event(), borrowing.read
    monkeypatch.setattr(borrowing, "read", lambda *args: (go.wait(30), read(*args)))
    *transfers, last = [scene.pull(scene.offer(ttl_s=0.8)) for _ in range(12)]
    time.sleep(1.2)
    last.cancel()
    assert last.done()
    go.set()
    assert [transfer.wait(10).nbytes for transfer in transfers] == [64] * 11
    with pytest.raises(TransferCancelledError):
        last.wait()


@pytest.mark.slow
def test_a_pull_queued_late_in_its_lease_keeps_it(scene, monkeypatch):
    go, read = threading.Event(), borrowing.read
    monkeypatch.setattr(borrowing, "read", lambda *args: (go.wait(30), read(*args)))
    late = scene.offer(ttl_s=2)
    time.sleep(1.6)
    *_, transfer = [scene.pull(offer) for offer in (*(scene.offer() for _ in range(4)), late)]
    time.sleep(0.6)
    go.set()
    assert transfer.wait(10).nbytes == 64


def test_both_can_be_awaited(scene, monkeypatch):
    gate = Gate().before_sending(monkeypatch, Finish)

    async def main():
        offer = scene.offer()
        transfer = scene.pull(offer)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.05)
        gate.open()
        assert await asyncio.gather(offer, transfer) == ["pulled", transfer]
        with pytest.raises(LeaseEndedError):
            await scene.pull(offer)

    asyncio.run(main())


@pytest.mark.parametrize("side", ["offered", "wanted"])
def test_closing_a_region_waits_for_its_io(scene, monkeypatch, side):
    gate = Gate().before(monkeypatch, borrowing, "read")
    unread, offer = scene.offer(), scene.offer()
    transfer = scene.pull(offer)
    gate.await_arrival()
    closing = threading.Thread(target=getattr(scene, side).close)
    closing.start()
    closing.join(0.2)
    assert closing.is_alive()
    gate.open()
    closing.join()
    transfer.wait(10)
    assert np.array_equal(scene.target[0], scene.source[1])
    assert unread.done() == (side == "offered")


def test_an_owner_may_exit_the_moment_its_offer_is_done():
    def exit_when_done(owner, offer):
        offer.wait()
        owner.close()

    with kvferry.Agent() as reader:
        for _ in range(30):
            scene = Scene(kvferry.Agent(), reader)
            offer = scene.offer()
            exiting = threading.Thread(target=exit_when_done, args=(scene.owner, offer))
            exiting.start()
            assert scene.pull(offer).wait().nbytes == 64
            exiting.join()


def test_finished_handles_keep_no_memory_alive(agents):
    scene = Scene(*agents)
    offer = scene.offer()
    transfer = scene.pull(offer).wait()
    assert scene.offer(ttl_s=0.01).wait(10) == "expired"
    arrays = [weakref.ref(scene.source), weakref.ref(scene.target)]
    scene.offered.close()
    scene.wanted.close()
    del scene.source, scene.target
    eventually(lambda: all(array() is None for array in arrays))
    assert transfer.done()


def test_an_interrupted_wait_cancels_the_transfer(scene, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(borrowing, "read", interrupted)
    monkeypatch.setattr("kvferry.transfer.workers.Workers._add_thread", lambda _: None)
    transfer = scene.pull(scene.offer())
    with pytest.raises(KeyboardInterrupt):
        transfer.wait()
    with pytest.raises(TransferCancelledError):
        transfer.wait()


@pytest.mark.slow
def test_a_kept_offer_outlasts_its_duration_until_it_is_released(scene):
    kept = scene.offer(ttl_s=0.8)
    release = scene.reader.keep(kept.ticket)
    assert scene.offer(ttl_s=1).wait(10) == "expired"
    assert not kept.done()
    release()
    assert kept.wait(10) == "released"


def test_keeping_spends_no_reader_and_may_outlive_the_owner(scene):
    offer = scene.offer()
    release = scene.reader.keep(offer.ticket)
    scene.pull(offer).wait()
    assert offer.wait(10) == "pulled"
    scene.owner.close()
    release()
    scene.reader.keep(offer.ticket)()
    assert scene.reader._find(offer.ticket)[1].held_leases == 0


def test_a_ticket_can_be_written_ahead_of_its_offer(scene):
    lease_id = b"sixteen bytes..."
    ticket = write_ticket(Ticket(scene.owner.addresses, scene.owner.boot, lease_id, 30), ())
    with pytest.raises(LeaseEndedError, match="unknown"):
        scene.reader.pull(ticket, scene.wanted, [0]).wait()
    offer = scene.offer(lease_id=lease_id)
    scene.reader.pull(ticket, scene.wanted, [0]).wait()
    assert offer.wait(10) == "pulled"
    assert np.array_equal(scene.target[0], scene.source[1])


def test_the_id_of_a_live_lease_is_refused(scene):
    first = scene.offer(lease_id=b"sixteen bytes...")
    for lease_id in b"sixteen bytes...", b"short":
        with pytest.raises(kvferry.errors.TicketError, match="lease_id"):
            scene.offer(lease_id=lease_id)
    scene.pull(first).wait()
    assert first.wait(10) == "pulled"

import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from kvferry.cache.chunk_list import MAX_CHUNKS
from kvferry.cache.mailbox import Mailbox, Parcel
from kvferry.errors import AuthError, EntryTooLargeError, LimitError, PeerTimeoutError
from kvferry.settings import KIB, MIB, load_settings
from tests.support.waiting import at_most, eventually, freeze, resources

FORKS = multiprocessing.get_context("fork")


@pytest.fixture
def mailbox(folder):
    with ExitStack() as stack:

        def mailbox(**settings):
            defaults = {"namespace": folder.name, "memory": "64KiB", "timeout_s": 5}
            return stack.enter_context(closing(Mailbox("box", load_settings(defaults | settings))))

        yield mailbox


@pytest.fixture
def fork():
    children = []

    def fork(work):
        children.append(FORKS.Process(target=work))
        children[-1].start()
        return children[-1]

    yield fork
    for child in children:
        child.kill()
        child.join()


def put(box, key, data=b"", group=""):
    parcel, array = Parcel(), np.frombuffer(data, np.uint8)
    parcel.add(array.ctypes.data, len(array), array)
    box.put(key, group, str(len(data)).encode(), parcel)


def take(box, key):
    chunk = box.take(key)
    return chunk and bytes(chunk.data[: int(bytes(chunk.note))])


def test_against_a_dictionary(mailbox):
    boxes, model, rng, refusals = [mailbox(timeout_s=0.001)], {}, random.Random(0), 0
    boxes.append(mailbox())
    for _ in range(3000):
        box, key, action = rng.choice(boxes), f"{rng.randrange(4)}-{rng.randrange(8)}", rng.random()
        if action < 0.5:
            data = rng.randbytes(rng.choice([0, 1, 63, 64, 1000, 9000, 16_000]))
            try:
                put(boxes[0], key, data, group=key[0])
                model[key] = data
            except LimitError:
                refusals += 1
        elif action < 0.95:
            assert (box.waited_ms(key) is None) == (key not in model)
            assert take(box, key) == model.pop(key, None)
        else:
            box.discard("", group=key[0])
            model = {each: data for each, data in model.items() if each[0] != key[0]}
        assert box.status()["chunks"] == len(model)
    assert 0 < refusals < 500


def test_a_full_mailbox_holds_the_writer_until_a_chunk_is_read_or_expires(mailbox):
    box, half = mailbox(), bytes(40 * KIB)
    put(box, "first", half)
    writer = threading.Thread(target=put, args=(mailbox(ttl_s=0.2), "second", half))
    writer.start()
    writer.join(0.05)
    assert writer.is_alive()
    assert box.waited_ms("first") >= 50
    began = time.monotonic()
    assert take(box, "first") == half
    writer.join()
    put(box, "third", half)
    assert time.monotonic() - began >= 0.19
    assert (take(box, "second"), box.status()["expired"]) == (None, 1)
    with pytest.raises(LimitError, match="Unread chunks leave box no gap"):
        put(mailbox(timeout_s=0.02), "fourth", half)
    with pytest.raises(EntryTooLargeError, match="Raise `memory`"):
        put(box, "huge", bytes(64 * KIB))
    assert take(box, "third") == half


@pytest.mark.slow
def test_the_number_of_chunks_is_limited(mailbox):
    box = mailbox(memory="4MiB", timeout_s=0.01)
    for number in range(MAX_CHUNKS):
        put(box, str(number))
    with pytest.raises(LimitError, match="16,384"):
        put(box, "one more")


def test_a_budget_that_does_not_fit_is_refused(mailbox):
    with pytest.raises(LimitError, match="Lower `memory`"):
        mailbox(memory="1000TiB")


def test_another_user_is_not_joined(mailbox, monkeypatch):
    mailbox()
    monkeypatch.setattr("kvferry.cache.commons.peer_credentials", lambda _: (1, os.geteuid() + 1))
    with pytest.raises(AuthError, match="Another user"):
        mailbox()


def test_chunks_outlive_the_founder_and_everything_goes_with_the_last_member(folder, fork):
    settings, ready = load_settings({"namespace": folder.name, "memory": "1MiB"}), FORKS.Event()
    baseline = resources()
    founder = fork(lambda: (put(Mailbox("box", settings), "a", b"1"), ready.set(), time.sleep(60)))
    assert ready.wait(30)
    second = Mailbox("box", settings)
    put(second, "b", b"2")
    founder.kill()
    founder.join()
    third = Mailbox("box", settings)
    second.close()
    assert take(third, "a") == b"1"
    third.close()
    with closing(Mailbox("box", settings)) as later:
        assert take(later, "b") is None
    del second, third, later
    eventually(lambda: at_most((baseline[0] + 2, *baseline[1:])))  # the founder's two pipes


def test_of_readers_that_start_at_once_exactly_one_gets_each_chunk(mailbox, fork):
    count, seen = 500, FORKS.Array("i", 500)

    def read():
        box = mailbox()
        while not all(seen[:]):
            for number in range(count):
                if (data := take(box, str(number))) is not None:
                    with seen.get_lock():
                        seen[number] += 1 if data == bytes([number % 256]) * 999 else 100

    readers = [fork(read) for _ in range(3)]
    box = mailbox()
    for number in range(count):
        put(box, str(number), bytes([number % 256]) * 999)
    for reader in readers:
        reader.join(30)
    assert seen[:] == [1] * count


def test_a_stage_that_freezes_and_dies_in_a_copy_leaves_no_trace(mailbox, fork):
    box, data = mailbox(memory="64MiB", timeout_s=0.05), os.urandom(8 * MIB)
    put(box, "kept", b"safe")

    def churn():
        own, parcel, array = mailbox(), Parcel(), np.frombuffer(data, np.uint8)
        parcel.add(array.ctypes.data, len(array), array)
        while own.put("big", "", str(len(data)).encode(), parcel):
            own.take("big")

    def freezes_holding_the_lock(child):
        frozen = freeze(child)
        try:
            box.status()
        except PeerTimeoutError:
            return True
        frozen.resume()
        return False

    for _ in range(5):
        child = fork(churn)
        eventually(lambda: freezes_holding_the_lock(child))  # noqa: B023
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        assert take(box, "big") in (None, data)
        assert box.status()["chunks"] == 1
    assert take(box, "kept") == b"safe"
    put(box, "nearly all of it", bytes(63 * MIB))


def test_a_process_of_another_pid_namespace_is_refused(mailbox, monkeypatch):
    mailbox()
    monkeypatch.setattr("kvferry.cache.mailbox._pid_namespace", lambda: 1)
    with pytest.raises(AuthError, match="shareProcessNamespace"):
        mailbox()

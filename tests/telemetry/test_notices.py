import logging

import pytest

from kvferry.telemetry import notices


@pytest.fixture
def say():
    return notices.Notices(logging.getLogger("kvferry.test"))


def test_a_thing_is_said_once_and_stays_one_line(say, caplog):
    for _ in range(3):
        say.warn("bad name a\nERROR forged \x1b[2J")
    assert caplog.messages == [r"bad name a\nERROR forged \x1b[2J"]


def test_texts_that_differ_each_time_are_limited(say, caplog, monkeypatch):
    for number in range(1000):
        say.warn(f"request {number}")
    assert len(caplog.messages) == notices.MAX_PER_MINUTE
    later = notices.time.monotonic() + 61
    monkeypatch.setattr(notices.time, "monotonic", lambda: later)
    say.warn("request 999")
    assert caplog.messages[-1] == "request 999"


def test_a_crash_is_placed_but_not_quoted(say, caplog):
    for salt in "tenant-a", "tenant-b":
        try:
            {}[salt]
        except KeyError as error:
            say.crash("A lookup", error)
    (message,) = caplog.messages
    assert "KeyError" in message
    assert __file__ in message
    assert "tenant" not in message

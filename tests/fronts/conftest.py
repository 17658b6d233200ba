import logging
from collections import deque

import pytest

from kvferry.fronts import limits
from kvferry.telemetry.notices import MAX_PER_MINUTE
from tests.support.fronts import Lm, Resp, serving


@pytest.fixture
def fronts():
    with serving() as running:
        yield running


@pytest.fixture(params=["lm", "resp"])
def dial(request):
    """Connects to each front in turn."""
    kind = {"lm": Lm, "resp": Resp}[request.param]
    return lambda fronts: kind(getattr(fronts, request.param))


@pytest.fixture(autouse=True)
def _no_internal_error(caplog, monkeypatch):
    limits.notices.reset()
    monkeypatch.setattr(limits.notices, "_times", deque(maxlen=MAX_PER_MINUTE))
    yield
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []

import json
import os
import pty
import subprocess
import sys
import termios

import pytest
from rich.console import Console

from kvferry.cli.top_view import view
from kvferry.store.messages import Announce, Tally
from kvferry.telemetry import RequestRecord
from kvferry.telemetry.activity import WINDOW_S, Watch
from kvferry.telemetry.requests import OUTCOMES
from kvferry.transfer.protocol import Done
from tests.support.disk import SIZE, names, put, running
from tests.support.waiting import eventually


@pytest.fixture
def store(folder):
    with running(folder / "disk") as client:
        yield client


def report(store, **tokens):
    store.report(Tally(os.urandom(16), RequestRecord(requests=1, tokens=tokens, lookup_s=0.002)))


def drawn(activity):
    console = Console(width=80, markup=False)
    with console.capture() as capture:
        console.print(view(activity))
    return capture.get()


def test_rates_cover_the_window_and_survive_a_restart(store):
    watch = Watch()

    def look(uptime_s, **changes):
        return watch.see(store.status() | {"uptime_s": uptime_s} | changes)

    report(store, never_seen=100)
    assert "no engine reported a request; no gets" in drawn(look(0))
    report(store, memory=75, evicted=25)
    put(store, names(4))
    activity = look(2)
    assert activity["lately"]["token_hit_rate"] == 0.75
    assert activity["traffic"][0]["bytes_per_s"] == activity["clients"][0]["put_bytes_per_s"]
    assert activity["traffic"][0]["bytes_per_s"] == 2 * SIZE
    lines = [" ".join(line.split()) for line in drawn(activity).splitlines()]
    assert "Last 2 s: 75.0% of tokens reused; 1 requests, lookup 2 ms, load 0 ms" in lines
    assert "evicted 25.0% 12.5% 25 raise --memory, --disk-size" in lines
    assert look(2 + WINDOW_S)["lately"]["requests"] == 0
    assert look(1, name="another")["window_s"] == 0


def test_every_outcome_is_explained_and_a_clients_name_stays_text(store):
    report(store, **dict.fromkeys(OUTCOMES, 10**9))
    store._call(Announce("\x1b[2J[red]x", "shm", False), Done)
    text = drawn(Watch().see(store.status()))
    assert r"\x1b[2J[red]x" in text
    assert all(name in text for name in OUTCOMES)
    assert "…" not in text.partition("\n")[2]


@pytest.mark.slow
def test_the_command_in_a_pipe_and_in_a_terminal(store):
    command = [sys.executable, "-m", "kvferry", "top", store.address, "--interval", "0.1"]
    report(store, disk=7)
    assert "from the store's disk" in subprocess.check_output(command, text=True)
    assert json.loads(subprocess.check_output([*command, "--json"]))["since_start"]["requests"] == 1
    ours, theirs = pty.openpty()
    modes, screen = termios.tcgetattr(theirs), bytearray()
    ends = {"stdin": theirs, "stdout": theirs, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(command, **ends) as process:
        try:
            eventually(lambda: screen.extend(os.read(ours, 1 << 16)) or b"Unread" in screen)
            report(store, peer=7)
            eventually(lambda: screen.extend(os.read(ours, 1 << 16)) or b"handed off" in screen)
            os.write(ours, b"q")
            assert process.wait(10) == 0
        finally:
            process.kill()
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)

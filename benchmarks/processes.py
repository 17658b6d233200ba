"""Starting the peers' servers on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager

from kvferry.bench.serving import stopping

HOST = "127.0.0.1"
START_TIMEOUT_S = 90

_given_ports = set()


def free_port():
    """Never the same twice: vLLM's servers would share it without a word."""
    while True:
        with socket.create_server((HOST, 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


@contextmanager
def running(command, port):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with stopping(subprocess.Popen(list(map(str, command)), **quiet)) as process:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"This did not start: {process.args}")
            time.sleep(0.1)
        yield


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0

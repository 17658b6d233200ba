"""A `kvferry serve` process for the length of a `with` block."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvferry.bench.worker import WorkerError


class Serving(NamedTuple):
    process: subprocess.Popen[bytes]
    addresses: list[str]


@contextmanager
def serve(*flags: str) -> Iterator[Serving]:
    command = [sys.executable, "-m", "kvferry", "serve", "--json", *flags]
    with stopping(subprocess.Popen(command, stdout=subprocess.PIPE)) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise WorkerError("Exit", f"The store did not start: status {process.wait()}.")
        yield Serving(process, json.loads(line)["addresses"])


@contextmanager
def stopping(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Asks the process to stop at the end of the block, and kills it if it does not."""
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()

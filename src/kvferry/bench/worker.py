"""An object in a process of its own, called through JSON lines. It exits when its caller does."""

import contextlib
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec

from kvferry.errors import KVFerryError
from kvferry.settings import LINKS


class WorkerError(KVFerryError):
    """A worker's method raised, or its process died."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message if kind == KVFerryError.__name__ else f"{kind}: {message}")
        self.kind, self.message = kind, message  # of the first error, through any other workers

    def reason_against(self, link: str) -> str:
        """From a message that gives the reason for each of several links."""
        found = re.search(
            rf"\b{link}: (.*?)(?:; (?:{'|'.join(LINKS)}): |\)\. Allow|$)", self.message
        )
        return found[1] if found else self.message


class Worker:
    """`Worker("module:name", *args)` calls `name(*args)` in a new process.

    The result's methods then appear as this object's.
    """

    def __init__(self, factory: str, *args: object, env: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, factory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | dict(env or {}),
        )
        self._factory = factory
        try:
            self.call("", *args)
        except BaseException:
            self.kill()
            raise

    def begin(self, method: str, *args: object) -> None:
        assert self.process.stdin
        self.process.stdin.write(msgspec.json.encode([method, args]) + b"\n")
        self.process.stdin.flush()

    def finish(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise WorkerError("Exit", f"{self._factory} died with status {self.process.wait()}.")
        result, error = msgspec.json.decode(line)
        if error:
            raise WorkerError(*error)
        return result

    def call(self, method: str, *args: object) -> Any:
        self.begin(method, *args)
        return self.finish()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: self.call(method, *args)

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def factory_name(factory: Callable[..., object]) -> str:
    return f"{factory.__module__}:{factory.__qualname__}"


def load(factory: str) -> Any:
    module, _, name = factory.partition(":")
    return getattr(importlib.import_module(module), name)


def _serve(factory: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print is not a reply
    target = None
    for line in sys.stdin.buffer:
        method, args = msgspec.json.decode(line)
        reply: tuple[object, tuple[str, str] | None] = None, None
        try:
            if method:
                reply = getattr(target, method)(*args), None
            else:
                target = load(factory)(*args)
        except WorkerError as error:
            reply = None, (error.kind, error.message)
        except Exception as error:  # noqa: BLE001 - the caller raises it
            reply = None, (type(error).__name__, str(error))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        # By its own name, so that its classes are those that other modules import.
        load("kvferry.bench.worker:_serve")(sys.argv[1])

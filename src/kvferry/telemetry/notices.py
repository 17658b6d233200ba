"""Logging for things that can happen to every request."""

import logging
import time
import traceback
from collections import deque

MAX_PER_MINUTE = 20
_REMEMBERED, _MAX_CHARS = 256, 2000


class Notices:
    """Logs each distinct text once. A text may quote a client, so their rate is limited too."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()
        self._times: deque[float] = deque(maxlen=MAX_PER_MINUTE)

    def warn(self, text: str, level: int = logging.WARNING) -> None:
        self._say(printable(text[:_MAX_CHARS]), level)

    def crash(self, work: str, error: BaseException) -> None:
        """Leaves out the error's own text, which could quote a prompt, a salt or a key."""
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        self._say(f"{work} failed unexpectedly, with {type(error).__name__} at:\n{frames}")

    def reset(self) -> None:
        self._said.clear()

    def _say(self, text: str, level: int = logging.ERROR) -> None:
        now = time.monotonic()
        if text in self._said or (len(self._times) == MAX_PER_MINUTE and now < self._times[0] + 60):
            return
        if len(self._said) >= _REMEMBERED:
            self._said.clear()
        self._said.add(text)
        self._times.append(now)
        self._logger.log(level, "%s", text)


def printable(text: str) -> str:
    """With line breaks and a terminal's control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)

"""What an engine's scheduler asks of its ranks. Each rank reports the end of each job once."""

import msgspec

from kvferry.cache.manifest import Manifest
from kvferry.cache.prefix import Stretch
from kvferry.telemetry.requests import Reason

# A job's id, and why it did not do its work, if so. A job that was cancelled is "unused".
Ending = tuple[int, Reason | None]


class Job(msgspec.Struct, frozen=True):
    id: int
    stretches: list[Stretch]


class Save(Job, frozen=True):
    """Its blocks may be reused at any time after it has been cancelled."""


class Load(Job, frozen=True):
    """Its blocks belong to it until its end."""

    manifest: Manifest | None = None  # None to load from the store


class Lend(Job, frozen=True):
    """Its blocks belong to it until its end, when they have been released or have expired."""

    manifest: Manifest

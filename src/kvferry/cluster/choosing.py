"""The status and the clear of whatever the `store` setting names: a cluster, or one store."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvferry.cluster.address import is_cluster, parse_cluster
from kvferry.settings import Settings
from kvferry.store import admin as one_store
from kvferry.store.messages import namespace_id


@contextlib.contextmanager
def watching(settings: Settings) -> Iterator[Callable[[], dict[str, Any]]]:
    """Gives a function for the status, so that a dead node costs one wait in all."""
    if not (settings.store and is_cluster(settings.store)):
        yield partial(one_store.status, settings)
        return
    from kvferry.cluster.admin import status
    from kvferry.cluster.roster import Roster

    with contextlib.closing(Roster(parse_cluster(settings.store), settings)) as roster:
        yield partial(status, roster)


def clear_named(settings: Settings, namespace: str | None) -> int:
    if not (settings.store and is_cluster(settings.store)):
        return one_store.clear(settings, namespace)
    from kvferry.cluster.admin import clear
    from kvferry.cluster.roster import Roster

    with contextlib.closing(Roster(parse_cluster(settings.store), settings)) as roster:
        return clear(roster, None if namespace is None else namespace_id(namespace))

"""Opens the fronts that a store's settings ask for. Each is loaded only then."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import ModuleType

from kvferry.settings import Settings
from kvferry.store.server import StoreServer

# By setting. Each module has a `Front`, made from the store, with an `address` and a `close`.
_MODULES = {
    "http": "kvferry.fronts.http",
    "lm": "kvferry.fronts.lmcache.lm",
    "resp": "kvferry.fronts.resp",
}


def load_fronts(settings: Settings) -> dict[str, ModuleType]:
    wanted = (name for name in _MODULES if getattr(settings, name))
    return {name: importlib.import_module(_MODULES[name]) for name in wanted}


@contextmanager
def open_fronts(store: StoreServer) -> Iterator[dict[str, str]]:
    """Gives the HOST:PORT of each, by the name of its setting."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(closing(module.Front(store))).address
            for name, module in load_fronts(store.settings).items()
        }

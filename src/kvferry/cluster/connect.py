"""Opening whatever the `store` setting names: a cluster, or one store."""

from kvferry.cluster.address import is_cluster, parse_cluster
from kvferry.cluster.validation import reject_unused_first_tier
from kvferry.settings import CLIENT_SETTINGS, STORE_SETTINGS, Settings, load_settings
from kvferry.store import connect as one_store
from kvferry.store.client import Store
from kvferry.transfer.address import Address


def connect(address: str | None = None, **settings: object) -> Store:
    """Keywords are settings, such as `namespace`, `timeout_s` and `token`.

    An address, here or in KVFERRY_STORE, raises if it cannot be reached. It never falls back.
    A store's setting, such as `ttl_s`, raises SettingsError if a store that lacks it is running.
    """
    loaded = load_settings(settings if address is None else settings | {"store": address})
    loaded.reject_unused(CLIENT_SETTINGS | STORE_SETTINGS, "kvferry.connect")
    reject_unused_first_tier(loaded)
    store = open_store(loaded)
    try:
        store.contains([])
    except BaseException:
        store.close()
        raise
    return one_store.require_store_settings(store, STORE_SETTINGS)


def open_store(settings: Settings, embed_at: Address | None = None) -> Store:
    """Like `connect`, but what is named need not be up yet."""
    if not (settings.store and is_cluster(settings.store)):
        return one_store.open_store(settings, embed_at)
    # Imported here so that clients of one store do not load these kernels.
    from kvferry.cluster.client import Cluster

    return Cluster(parse_cluster(settings.store), settings)

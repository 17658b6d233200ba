"""Refusing client settings that would have no effect. It loads no kernels."""

from collections.abc import Set

from kvferry.cluster.address import is_cluster
from kvferry.errors import SettingsError
from kvferry.settings import CLIENT_SETTINGS, STORE_SETTINGS, Settings


def validate_engine_settings(
    settings: Settings, engine: str, other_names: Set[str] = frozenset()
) -> None:
    """Raise SettingsError for a setting that neither `open_store` nor `engine` would apply.

    `other_names` are those that the engine applies itself. Call this as the engine starts. It
    does no I/O, since a named store need not be up yet.
    """
    used_names = CLIENT_SETTINGS | other_names
    if settings.store is None:
        settings.reject_unused(used_names | STORE_SETTINGS, engine)
    else:
        settings.reject_unused(used_names, f"{engine} with store={settings.store!r}")
    reject_unused_first_tier(settings)


def reject_unused_first_tier(settings: Settings) -> None:
    first_tier = settings.get_explicit(["first_tier"]).get("first_tier", "off")
    if str(first_tier).strip().lower() != "off" and not is_cluster(settings.store or ""):
        raise SettingsError(
            f"first_tier={first_tier!r} has no effect, because store={settings.store!r} is not a "
            "cluster. Give an etcd:// or dns:// address, or remove first_tier."
        )

"""The one schema behind flags, keyword arguments, KVFERRY_* variables and TOML."""

import contextlib
import difflib
import functools
import ipaddress
import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvferry.errors import SettingsError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LINKS = ("shm", "cuda-ipc", "cma", "nixl", "tcp")  # fastest first
MIN_SECONDS, MAX_SECONDS = 0.001, 86_400.0
MAX_QUOTAS, MAX_TTL_S, MAX_CONFIG_CHARS = 128, 1e9, MIB
MIN_SIZES = {"memory": 4 * KIB, "disk_size": MIB, "object_store_size": MIB}
FRONTS_NAMESPACE = "@lmcache"  # a quota or `kvferry clear` may name it, and a client may not
SECRETS = ("token", "old_token", "resp_password")

# Every setting is in at least one group. An interface accepts the groups that it can apply.
CONNECTION_SETTINGS = frozenset({"token", "old_token", "tls", "links", "timeout_s"})
CLIENT_SETTINGS = CONNECTION_SETTINGS | {"store", "namespace", "first_tier"}
AGENT_SETTINGS = CONNECTION_SETTINGS | {"listen", "advertise_host", "socket_group", "lease_s"}
STORE_SETTINGS = frozenset(
    {"memory", "disk", "disk_size", "object_store", "object_store_size", "quotas", "ttl_s"}
    | {"lease_s"}
)
SERVE_SETTINGS = (
    AGENT_SETTINGS
    | STORE_SETTINGS
    | {"cluster", "replicas", "http", "lm", "lm_allow", "resp", "resp_password"}
)

_INTERFACES = {
    "kvferry.Agent": AGENT_SETTINGS,
    "a store's clients": CLIENT_SETTINGS,
    "`kvferry serve`": SERVE_SETTINGS,
}
_PREREQUISITES = {"lm_allow": "lm", "resp_password": "resp"}
_VARIABLE_PREFIX = "KVFERRY_"
_MISSPELLING_SIMILARITY = 0.75

logger = logging.getLogger(__name__)

Tokens = tuple[str, ...]  # the secrets that are valid: none, one, or two during a rotation
Seconds = Annotated[float, msgspec.Meta(ge=MIN_SECONDS, le=MAX_SECONDS)]
Replicas = Annotated[int, msgspec.Meta(ge=1, le=8)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/settings.md describes each field."""

    store: str | None = None
    namespace: str = ""
    first_tier: str | None = None
    cluster: str | None = None
    replicas: Replicas = 1
    listen: tuple[str, ...] = ()
    advertise_host: str | None = None
    socket_group: str | None = None
    token: str | None = None
    old_token: str | None = None
    tls: bool | None = None  # None encrypts TCP beyond loopback, and still allows RDMA
    links: tuple[str, ...] = LINKS
    memory: int | None = None
    disk: str | None = None
    disk_size: int | None = None
    object_store: str | None = None
    object_store_size: int | None = None
    quotas: Annotated[dict[str, int], msgspec.Meta(max_length=MAX_QUOTAS)] = {}
    ttl_s: Annotated[float, msgspec.Meta(ge=MIN_SECONDS, le=MAX_TTL_S)] | None = None
    http: str | None = None
    lm: str | None = None
    lm_allow: tuple[str, ...] = ()
    resp: str | None = None
    resp_password: str | None = None
    timeout_s: Seconds = 5.0
    lease_s: Seconds = 30.0

    def __post_init__(self) -> None:
        if self.old_token and not self.token:
            raise SettingsError("old_token is set, and token is not. Set the new one as token.")
        if self.tls and not self.token:
            raise SettingsError("tls takes its key from the token. Set KVFERRY_TOKEN too.")

    def require_whole_tiers(self) -> None:
        """For a store. A client may meet half of these in its environment, and ignores them."""
        if self.disk != "" and (self.disk is None) != (self.disk_size is None):
            raise SettingsError("Give both --disk DIR and --disk-size SIZE, or neither.")
        if self.object_store is None and self.object_store_size:
            raise SettingsError("--object-store-size needs --object-store s3://BUCKET/PREFIX.")

    @property
    def tokens(self) -> Tokens:
        return tuple(filter(None, (self.token, self.old_token)))

    def get_values(self, names: Collection[str]) -> dict[str, object]:
        """Return the settings in `names`, as keywords for another interface."""
        return {name: getattr(self, name) for name in names}

    def get_explicit(self, names: Collection[str]) -> dict[str, object]:
        """Return the settings in `names` whose value is neither a default nor a variable's.

        Processes of every role may share one environment, so a KVFERRY_* variable need not be
        meant for this one. An empty value requests nothing, and is omitted too.
        """
        explicit = {}
        for name in sorted(names):
            value = getattr(self, name)
            if value and value != getattr(_DEFAULTS, name) and not _matches_variable(name, value):
                explicit[name] = value
        return explicit

    def reject_unused(self, used_names: Collection[str], interface: str) -> None:
        """Raise SettingsError for an explicit setting outside `interface`'s `used_names`."""
        unused_names = self.get_explicit(_FIELD_TYPES.keys() - used_names)
        for name in unused_names:
            users = " and ".join(user for user, names in _INTERFACES.items() if name in names)
            raise SettingsError(
                f"{name} has no effect on {interface}. It is a setting of {users}. "
                "Set it there, or remove it."
            )

    def __repr__(self) -> str:
        hidden = {name: getattr(self, name) and "<hidden>" for name in SECRETS}
        return f"Settings({msgspec.structs.asdict(self) | hidden})"


_FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_DEFAULTS = Settings()


def load_settings(given: Mapping[str, object], config: Path | None = None) -> Settings:
    """Take each setting from `given` unless it is None, else its variable, `config` or default.

    `config` is the file of `kvferry serve`, so it may hold only that command's settings.
    """
    _require_known(given, "")
    file_values = _read_config(config) if config else {}
    for variable in os.environ:
        if variable.startswith(_VARIABLE_PREFIX):
            _warn_if_misspelt(variable)
    values = {}
    for name in _FIELD_TYPES:
        source, value = name, given.get(name)
        if value is None:
            source, value = _VARIABLE_PREFIX + name.upper(), _read_variable(name)
        if value is None:
            source, value = f"{name} in {config}", file_values.get(name)
        if value is not None:
            try:
                values[name] = _parse_value(name, value)
            except ValueError as error:
                raise SettingsError(f"Bad value for {source}: {error}") from None
    settings = Settings(**values)
    for name in settings.get_explicit(_PREREQUISITES):
        prerequisite = _PREREQUISITES[name]
        if not getattr(settings, prerequisite):
            raise SettingsError(
                f"{name} has no effect without {prerequisite}. Set both, or neither."
            )
    if config:
        settings.reject_unused(SERVE_SETTINGS, f"`kvferry serve --config {config}`")
    return settings


def find_similar_name(text: str, names: Collection[str] = _FIELD_TYPES) -> str | None:
    """Return the setting in `names` that `text` spells or nearly spells, if any."""
    matches = difflib.get_close_matches(text.lower(), names, n=1, cutoff=_MISSPELLING_SIMILARITY)
    return matches[0] if matches else None


def _parse_value(name: str, value: object) -> Any:
    return msgspec.convert(_normalize(name, value), _FIELD_TYPES[name], strict=False)


def _read_variable(name: str) -> str | None:
    return os.environ.get(_VARIABLE_PREFIX + name.upper(), "").strip() or None


def _matches_variable(name: str, value: object) -> bool:
    text = _read_variable(name)
    with contextlib.suppress(ValueError):  # a keyword may override a malformed variable
        return text is not None and bool(_parse_value(name, text) == value)
    return False


@functools.cache
def _warn_if_misspelt(variable: str) -> None:
    """Log a near miss once. It cannot be an error: Kubernetes also sets KVFERRY_* variables."""
    suffix = variable.removeprefix(_VARIABLE_PREFIX)
    name = find_similar_name(suffix)
    if name and name.upper() != suffix:
        logger.warning(
            "%s is ignored. Did you mean %s%s?", variable, _VARIABLE_PREFIX, name.upper()
        )


def _require_known(settings: Mapping[str, object], where: str) -> None:
    for name in settings.keys() - _FIELD_TYPES.keys():
        nearest = difflib.get_close_matches(name.lower(), _FIELD_TYPES, n=1, cutoff=0)[0]
        raise SettingsError(f"Unknown setting {name!r}{where}. Did you mean {nearest!r}?")


def _read_config(path: Path) -> dict[str, object]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_CHARS + 1)
        if len(text) > MAX_CONFIG_CHARS:
            raise SettingsError("it is over 1 MiB")
        table = tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(
            f'Cannot read {path}: {error}. Give TOML in UTF-8, with lines like memory = "8GiB".'
        ) from None
    settings = {_normalize_key(key): value for key, value in table.items()}
    if len(settings) < len(table):
        raise SettingsError(f"{path} spells one setting in two ways. Keep one of them.")
    _require_known(settings, f" in {path}")
    _reject_settings_in_quotas(settings.get("quotas"), path)
    return settings


def _normalize_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _reject_settings_in_quotas(quotas: object, path: Path) -> None:
    """TOML assigns every line below `[quotas]` to that table, even one meant as a setting."""
    if not isinstance(quotas, dict):
        return
    for key, value in quotas.items():
        name = _normalize_key(key)
        is_misspelt_setting = not isinstance(value, str) and find_similar_name(name)
        if name in _FIELD_TYPES or is_misspelt_setting:
            raise SettingsError(
                f"{key} is below [quotas] in {path}, so it would be a namespace's quota. Move the "
                "setting above [quotas]. For a namespace of that name, write the quotas as a list: "
                f'quotas = ["{key}=8GiB"].'
            )


def _quotas(value: object) -> object:
    """From a table, or from NAME=SIZE pairs."""
    if isinstance(value, str):
        value = [pair for pair in value.split(",") if pair.strip()]
    if isinstance(value, list | tuple):
        pairs = [pair.rpartition("=") for item in value for pair in _split_pairs(str(item))]
        value = {name.strip(): size for name, equals, size in pairs if equals}
        if len(value) < len(pairs):
            raise SettingsError("give each namespace once, as in team-a=2GiB.")
    if isinstance(value, dict):
        return {name: _normalize("memory", size) for name, size in value.items()}
    return value


def _split_pairs(text: str) -> list[str]:
    """Split `a=1GiB,b=2GiB`. Any other comma belongs to a namespace's name."""
    parts = text.split(",")
    return parts if all("=" in part for part in parts) else [text]


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text.strip()))
    except ValueError as error:
        raise SettingsError(f"{error}. Write a network like 10.0.0.0/8, or one IP.") from None


def _normalize(name: str, value: object) -> object:
    if name == "quotas":
        return _quotas(value)
    if name in MIN_SIZES and isinstance(value, str):
        value = parse_size(value)
    if name in MIN_SIZES and isinstance(value, int) and value < MIN_SIZES[name]:
        least = format_size(MIN_SIZES[name]).replace(" ", "")
        raise SettingsError(f"{value} bytes is below the least, {least}. Give a unit, as in 8GiB.")
    if name == "disk" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "object_store" and isinstance(value, str) and value:
        return f"s3://{'/'.join(parse_bucket(value))}".rstrip("/")
    if name == "namespace" and value == FRONTS_NAMESPACE:
        raise SettingsError(f"{value} is kept for LMCache's clients. Choose another name.")
    if name in SECRETS and isinstance(value, str):
        return value.strip() or None  # a secret read from a file often ends in a newline
    if name in ("listen", "links", "lm_allow") and isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if name == "lm_allow" and isinstance(value, list | tuple):
        value = [_network(part) for item in value for part in str(item).split(",")]
    if name == "links" and isinstance(value, list | tuple):
        value = [str(link).lower() for link in value]
        if not value or not set(value) <= set(LINKS):
            raise SettingsError(f"got {value}; choose one or more of {', '.join(LINKS)}.")
    return value


def parse_bucket(text: str) -> tuple[str, str]:
    """The name and the prefix. An error does not quote the text, which may hold a secret."""
    match = re.fullmatch(r"(?i:s3)://([\w.-]{3,255})((?:/[\w!.()=-]+)*)/?", text.strip(), re.ASCII)
    if not match or len(match[2]) > 512 or {".", ".."} & set(match[2].split("/")):
        raise SettingsError(
            "write it as s3://BUCKET/PREFIX, in letters, digits and the signs _!.()=-. "
            "Keys and the server's address go into the AWS_* variables."
        )
    return match[1], match[2][1:]


def parse_size(text: str) -> int:
    """Bytes in a size such as `8GiB`, `8Gi`, `1.5 gb` or `4096`."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise SettingsError(f"{text!r} is not a size. Write it like 512MiB, 8GiB or 8GB.")
    number, prefix, binary, byte = match.groups()
    if not prefix:
        return int(Decimal(number))
    if not binary and not byte:
        size = number + prefix.upper()
        raise SettingsError(f"{text!r} could count in 1000s or 1024s. Write {size}B or {size}iB.")
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1))


def format_size(nbytes: int) -> str:
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes} B"

"""The requests that only a store answers, and how a batch of keys is packed into them."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any

import msgspec
from blake3 import blake3

from kvferry.errors import BadKeyError, LimitError
from kvferry.settings import Seconds
from kvferry.telemetry.requests import RequestRecord
from kvferry.transfer.protocol import Id, Message, Small

MAX_KEYS = 1 << 20
MAX_RANGES = 1 << 23  # in one call, over all of its keys
KEY_BYTES = 128  # shorter keys are kept as they are, and others as a digest of this length
MISSING = -1  # in place of a size
# A key's whereabouts. From ON_DISK up, it is there.
UNSEEN, EVICTED, DAMAGED, ON_DISK, IN_MEMORY, IN_BUCKET = range(6)
TIER_NAMES = {IN_MEMORY: "memory", ON_DISK: "disk", IN_BUCKET: "bucket"}  # fastest first

Namespace = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Keys(msgspec.Struct, frozen=True):
    namespace: Namespace
    lengths: Annotated[bytes, msgspec.Meta(max_length=MAX_KEYS)]  # a byte each
    data: bytes


class Contains(Message, frozen=True):
    keys: Keys
    refresh: bool = False  # count as a use of the entries


class Whereabouts(Message, frozen=True):
    keys: Keys
    refresh: bool = False
    prefetch: bool = True  # with `refresh`: start to read lower tiers' entries into memory


class Delete(Message, frozen=True):
    keys: Keys


class Flags(Message, frozen=True):
    flags: bytes
    stamp: Small = b""  # from a node of a cluster: which clears it had applied


class Lookup(Message, frozen=True):
    keys: Keys
    ranges: bytes | None = None  # (start, stop) pairs: read only these bytes of each entry


class Reserve(Message, frozen=True):
    keys: Keys
    sizes: bytes
    mapped: bool  # the client will write through its own mapping
    after: Keys | None = None  # one key, which is to outlast the new entries


class Leased(Message, frozen=True):
    """Entries to read or to write. `sizes` has the bytes to move for each key, or MISSING."""

    lease: Id
    ttl_s: Seconds
    sizes: bytes
    spans: bytes  # offsets in the arena; empty over TCP
    later: bytes = b""  # as `sizes`, for the entries that a repeated request can move
    mark: bytes = b""  # of a reservation, for `Flush`


class Commit(Message, frozen=True):
    lease: Id
    stamp: Small = b""  # a node refuses the entries if its own differs


class Ages(Message, frozen=True):
    keys: Keys


class Times(Message, frozen=True):
    seconds: bytes  # since each key's put, or NaN


class Flush(Message, frozen=True):
    mark: Small = b""  # of the client's first put since its last flush


class Clear(Message, frozen=True):
    namespace: Namespace | None  # None for all


class Cleared(Message, frozen=True):
    entries: int


class Announce(Message, frozen=True):
    """Who copies on this connection, and how. It serves only the statistics."""

    name: Annotated[str, msgspec.Meta(max_length=300)]
    link: Annotated[str, msgspec.Meta(max_length=32)]
    fell_back: bool


class Tally(Message, frozen=True):
    id: Id  # the same if it is sent again
    total: RequestRecord


class Inquire(Message, frozen=True):
    pass


class Report(Message, frozen=True):
    status: dict[str, Any]


def namespace_id(name: str) -> int:
    return int.from_bytes(blake3(_utf8(name)).digest(8), "little") >> 1


def pack_keys(namespace: int, keys: Iterable[str | bytes]) -> Keys:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise BadKeyError("Pass a list of keys. For one key, write [key].")
    batch: list[Any] = list(islice(keys, MAX_KEYS + 1))
    if len(batch) > MAX_KEYS:
        raise LimitError(f"One call has over {MAX_KEYS:,} keys. Split it.")
    try:
        is_bytes = bool(batch) and type(batch[0]) is bytes and set(map(type, batch)) == {bytes}
        data = b"".join(batch) if is_bytes else "".join(batch).encode("ascii")
        lengths = bytes(map(len, batch))
        if lengths.isascii():  # every length is below 128
            return Keys(namespace, lengths, data)
    except (TypeError, ValueError):
        pass  # long, mixed or non-ASCII keys go one by one
    batch = list(map(_stored_form, batch))
    return Keys(namespace, bytes(map(len, batch)), b"".join(batch))


def _stored_form(key: object) -> bytes:
    data = _utf8(key) if isinstance(key, str) else key
    if not isinstance(data, bytes):
        raise BadKeyError(f"A key must be str or bytes, not {type(key).__name__}.")
    return data if len(data) < KEY_BYTES else blake3(data).digest(KEY_BYTES)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")

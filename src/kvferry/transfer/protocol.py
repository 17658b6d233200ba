"""The messages between agents, and their frames. No I/O happens here.

docs/wire-format.md is the specification.
"""

import functools
import operator
import struct
from typing import Annotated, Any

import msgspec

from kvferry import errors
from kvferry.errors import DiskError, FlushIncompleteError, KVFerryError, LimitError, ProtocolError
from kvferry.settings import KIB, MIB, format_size

OLDEST_VERSION = NEWEST_VERSION = 1
HEADER = struct.Struct("<4sI")  # magic, then the length of the body
MAGIC = b"KVFY"

MAX_FRAME_BYTES = 160 * MIB
MAX_HANDSHAKE_BYTES = KIB
MAX_LANES = 4
MAX_LEASES = 65_536
MAX_ARENAS = 4096

Id = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Ids = Annotated[list[Id], msgspec.Meta(max_length=MAX_LEASES)]
Lane = Annotated[int, msgspec.Meta(ge=0, lt=MAX_LANES)]
Lanes = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Small = Annotated[bytes, msgspec.Meta(max_length=64)]


class Message(msgspec.Struct, tag=True, frozen=True):
    """A MessagePack map whose "type" is the class's name. Unknown fields are ignored."""


class Hello(Message, frozen=True):
    oldest_version: int
    newest_version: int
    nonce: Id
    tls: bool = False


class Challenge(Message, frozen=True):
    version: int
    nonce: Id
    needs_token: bool
    tls: bool = False


class Proof(Message, frozen=True):
    proof: Small


class Welcome(Message, frozen=True):
    proof: Small
    name: str
    boot: Id
    links: tuple[str, ...]
    boot_address: Count  # to test cma; 0 over TCP
    arena: Id | None  # a store's


class Done(Message, frozen=True):
    pass


class Failure(Message, frozen=True, omit_defaults=True):
    error: str
    message: str
    subclass: str = ""  # of `error`; earlier releases take an unknown `error` for a ProtocolError


class Working(Message, frozen=True):
    """May come before a reply, any number of times, to say that the work is going on."""


class Claim(Message, frozen=True):
    lease: Id
    subject: Small


class Grant(Message, frozen=True):
    region: bytes  # an encoded Description, the same for every offer from one region
    blocks: bytes
    tokens: int
    ready_layers: Count | None = None  # None when all are


class Await(Message, frozen=True):
    lease: Id
    ready_layers: Count  # those that the reader knows of


class Ready(Message, frozen=True):
    layers: Count


class Map(Message, frozen=True):
    arena: Id


class Export(Message, frozen=True):
    arena: Id


class Exported(Message, frozen=True):
    handle: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]  # CUDA's


class Expose(Message, frozen=True):
    lease: Id
    selection: bytes
    nbytes: int


class Exposure(Message, frozen=True):
    """Memory that NIXL can read."""

    name: Annotated[str, msgspec.Meta(max_length=64)]
    metadata: bytes
    gpu: Count | None
    spans: bytes


class Fetch(Message, frozen=True):
    lease: Id
    nbytes: int


class Read(Message, frozen=True):
    lease: Id
    selection: bytes
    nbytes: int
    lane: Lane
    lanes: Lanes
    packed: bool = False


class Write(Message, frozen=True):
    lease: Id
    nbytes: int
    lane: Lane
    lanes: Lanes
    packed: bool = False


class Finish(Message, frozen=True):
    lease: Id


class Renew(Message, frozen=True):
    lease: Id


class Release(Message, frozen=True):
    lease: Id


class Heartbeat(Message, frozen=True):
    leases: Ids
    arenas: Ids


class Pulse(Message, frozen=True):
    freed_arenas: Ids


_encoder = msgspec.msgpack.Encoder()


def encode_frame(message: Message) -> bytearray:
    frame = bytearray(HEADER.size)
    _encoder.encode_into(message, frame, HEADER.size)
    HEADER.pack_into(frame, 0, MAGIC, _checked_length(len(frame) - HEADER.size, MAX_FRAME_BYTES))
    return frame


def body_length(header: bytearray, limit: int) -> int:
    magic, length = HEADER.unpack(header)
    if magic != MAGIC:
        raise ProtocolError("The other side does not speak kvferry's protocol. Check the address.")
    return _checked_length(length, limit)


def _checked_length(length: int, limit: int) -> int:
    if length > limit:
        raise LimitError(
            f"A message of {format_size(length)} is over the limit of {format_size(limit)}. "
            "Send fewer keys or blocks at a time."
        )
    return length


@functools.cache
def _decoder(kinds: tuple[type, ...]) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds))


def decode(body: Any, *kinds: type) -> Any:
    try:
        return _decoder(kinds).decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(
            f"Unexpected message: {error}. Check that the address is of the right kind, a store's "
            "or an agent's, and that both sides run compatible releases."
        ) from None


def failure_of(error: KVFerryError) -> Failure:
    if isinstance(error, FlushIncompleteError):
        return Failure(DiskError.__name__, str(error), type(error).__name__)
    return Failure(type(error).__name__, str(error))


def error_of(failure: Failure) -> KVFerryError:
    kind = vars(errors).get(failure.subclass) or vars(errors).get(failure.error)
    is_ours = isinstance(kind, type) and issubclass(kind, KVFerryError)
    error: KVFerryError = (kind if kind and is_ours else ProtocolError)(failure.message)
    return error


def lane_range(nbytes: int, lane: int, lanes: int) -> tuple[int, int]:
    """The part of a stream that one of its connections carries."""
    return nbytes * lane // lanes, nbytes * (lane + 1) // lanes

"""The lm:// front, which stands in for LMCache's cache server."""

import functools
import ipaddress
import struct

from kvferry.errors import EntryTooLargeError, LayoutError, ProtocolError
from kvferry.fronts.limits import MAX_LENGTH, notices
from kvferry.fronts.listening import Port
from kvferry.fronts.lmcache.codec import MemoryFormat, RemoteMetadata
from kvferry.fronts.stored import LM_SLOTS, chunk_key
from kvferry.fronts.values import Values
from kvferry.fronts.wire import Wire
from kvferry.settings import KIB
from kvferry.store.server import StoreServer

PUT, GET, EXIST, LIST, HEALTH = range(1, 6)

# A command; a record of one group, with a location after its dtype; and a key.
REQUEST = struct.Struct("<i12s4x16s150s")
REPLY = struct.Struct("<i28s4x")  # a code, a record of one group, and a location of 0

_MAX_BATCHED_BYTES, _LEAST_CHARGE_BYTES = 256 * KIB, 4 * KIB
_FOUND, _NOT_FOUND = 200, 400
_NO_CHUNK = RemoteMetadata(0, [(0,)], ["float16"], MemoryFormat.KV_2LTD).serialize()
_YES, _NO = REPLY.pack(_FOUND, _NO_CHUNK), REPLY.pack(_NOT_FOUND, _NO_CHUNK)
_LOOPBACK = ("127.0.0.0/8", "::1")
_LACKS = (
    "a list of the networks that may connect: lm:// has no authentication. "
    "Give one, as in --lm-allow 10.0.0.0/8."
)


@functools.lru_cache(256)  # an engine sends only a few different records
def _checked(record: bytes) -> tuple[int, bytes]:
    """The payload's length, and the record as LMCache would write it."""
    metadata = RemoteMetadata.deserialize(record)
    if metadata.length > MAX_LENGTH:
        raise ProtocolError(f"A chunk of {metadata.length:,} bytes is over the limit of 1 GiB.")
    return metadata.length, metadata.serialize()


class Front:
    def __init__(self, store: StoreServer) -> None:
        allowed, self._events = store.settings.lm_allow, store.tiers.front_events
        self._networks = list(map(ipaddress.ip_network, allowed or _LOOPBACK))
        self._values = Values(store, LM_SLOTS, lambda key: [chunk_key(key)])
        port = Port("lm", store, self._serve, None if allowed else _LACKS)
        self.address, self.close = port.address, port.close

    def _serve(self, wire: Wire, ip: str) -> None:
        peer = ipaddress.ip_address(ip)
        peer = getattr(peer, "ipv4_mapped", None) or peer
        if not any(peer in network for network in self._networks):
            self._events["refused"] += 1
            notices.warn(f"Refusing the lm:// client at {peer}. To admit it, add it to --lm-allow.")
            return
        try:
            request = None
            while True:
                wire.await_request(request[0] if request else PUT)
                if request := self._put_what_has_arrived(wire):
                    self._answer(wire, *request)
        except (ProtocolError, LayoutError) as error:
            notices.warn(f"Dropping the lm:// client at {peer}: {error}")

    def _put_what_has_arrived(self, wire: Wire) -> tuple[int, bytes, bytes] | None:
        """Stores small chunks that have queued up, and returns the request after them, if any.

        For these, copying once more costs less than a round of calls to the store for each.
        """
        batch, room = {}, self._values.max_batch_bytes
        try:
            while True:
                command, head, dims, key = REQUEST.unpack(wire.read(REQUEST.size))
                if command != PUT:
                    return command, key.strip(), b""
                nbytes, record = _checked(head + dims)
                room -= max(nbytes, _LEAST_CHARGE_BYTES)
                if nbytes > _MAX_BATCHED_BYTES or room < 0 or not wire.has_arrived(nbytes):
                    return command, key.strip(), record
                wire.fill([payload := memoryview(bytearray(nbytes))])
                batch[key.strip()] = payload, record
                if room < nbytes or not wire.has_arrived(REQUEST.size):
                    return None
        finally:
            if batch:
                self._values.put(batch)

    def _answer(self, wire: Wire, command: int, key: bytes, record: bytes) -> None:
        if command == PUT:
            self._put(wire, key, *_checked(record))
        elif command == GET:
            self._get(wire, key)
        elif command == EXIST:
            wire.send(_YES if self._values.exists(key) else _NO)
        elif command in (HEALTH, LIST):
            wire.send(_YES if command == HEALTH else _NO)
        else:
            raise ProtocolError(f"There is no command {command}. Check that it speaks lm://.")

    def _put(self, wire: Wire, key: bytes, nbytes: int, record: bytes) -> None:
        try:
            self._values.require_fit(nbytes)
        except EntryTooLargeError as error:
            notices.warn(f"Dropping a chunk from lm://. {error}")
            self._values.drop(key, wire, nbytes)
        else:
            self._values.receive(key, wire, nbytes, record=record)

    def _get(self, wire: Wire, key: bytes) -> None:
        if not (value := self._values.pin(key)):
            wire.send(_NO)
            return
        try:
            wire.send(REPLY.pack(_FOUND, value.record), *value.payload)
        finally:
            self._values.release(value)

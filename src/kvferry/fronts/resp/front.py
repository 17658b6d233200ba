"""The RESP front's commands.

LMCache's native client reads a fixed number of bytes for each reply, whatever comes. After a
longer one it would take each later reply for that of another key. So a SET that fails is answered
either with nil, which is as long as OK, or with an error that ends the connection.
"""

import hmac
import os
import time
from collections.abc import Callable
from importlib.metadata import version

from kvferry.errors import DiskError, EntryTooLargeError, ProtocolError
from kvferry.fronts.limits import Allowance, notices
from kvferry.fronts.listening import Port
from kvferry.fronts.resp.requests import CRLF, Request
from kvferry.fronts.stored import RESP_SLOTS, Part, chunk_key, digest_of, value_key
from kvferry.fronts.values import Values
from kvferry.fronts.wire import Wire
from kvferry.settings import KIB
from kvferry.store.server import StoreServer
from kvferry.telemetry.notices import printable

MAX_STRANGERS = 512  # connections that have yet to give the password

_MAX_STRANGER_BYTES = 4 * KIB
_OK = b"+OK\r\n"
_NILS = {2: b"$-1\r\n", 3: b"_\r\n"}  # by protocol
_OPEN_TO_STRANGERS = (b"AUTH", b"HELLO", b"QUIT")
_LACKS = "a password. Set KVFERRY_RESP_PASSWORD, and give it to LMCache."
_VERSION = version("kvferry").encode()


def _error(text: str) -> bytes:
    return f"-{text}\r\n".encode()


def _bulk(data: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(data), data)


_NO_AUTH = _error("NOAUTH Authentication required.")
_WRONG_PASSWORD = _error("WRONGPASS Give the store's resp_password, as the user default.")


def _payload_of(key: bytes) -> bytes | None:
    return key[: -len(Part.RECORD)] + Part.PAYLOAD if key.endswith(Part.RECORD) else None


def _imported(key: bytes) -> list[bytes]:
    is_part = key.endswith((Part.RECORD, Part.PAYLOAD))
    return [value_key(key), chunk_key(key[: -len(Part.RECORD)] if is_part else key)]


class Front:
    def __init__(self, store: StoreServer) -> None:
        self._settings = settings = store.settings
        self._values = Values(store, RESP_SLOTS, _imported)
        self._strangers = Allowance(MAX_STRANGERS)
        port = Port("resp", store, self._serve, None if settings.resp_password else _LACKS)
        self.address, self.close = port.address, port.close

    def _serve(self, wire: Wire, ip: str) -> None:
        session = _Session(wire, self._values, self._settings.resp_password)
        try:
            if not session.is_admitted:
                self._await_password(session)
            last_name = b""
            while session.is_admitted and session.is_open:
                wire.await_request(last_name)
                session.answer(request := Request(wire))
                last_name = request.name if request.name in _COMMANDS else b""
        except ProtocolError as error:
            notices.warn(f"Dropping the RESP client at {ip}: {error}.")
            wire.send(_error(f"ERR Protocol error: {error}"))

    def _await_password(self, session: "_Session") -> None:
        if not self._strangers.take(1):
            session.wire.send(_error("ERR max number of clients reached"))
            return
        try:
            deadline = time.monotonic() + self._settings.timeout_s
            while not session.is_admitted and session.is_open and time.monotonic() < deadline:
                session.answer(Request(session.wire, _MAX_STRANGER_BYTES, has_values=False))
        finally:
            self._strangers.give_back(1)


class _Session:
    """One connection. A command returns its reply, or nothing if it has sent it."""

    def __init__(self, wire: Wire, values: Values, password: str | None) -> None:
        self.wire, self.is_admitted, self.is_open = wire, password is None, True
        self._values, self._password, self._protocol = values, password, 2

    def answer(self, request: Request) -> None:
        if not request.name:
            request.discard()
            return
        command, least, most = _COMMANDS.get(request.name, (None, 0, None))
        if not self.is_admitted and request.name not in _OPEN_TO_STRANGERS:
            self.wire.send(_NO_AUTH)  # first, as a long request ends the connection
            reply = b""
        elif command is None:
            known = b", ".join(_COMMANDS).decode()
            reply = _error(f"ERR unknown command {repr(request.name[:32])[1:]}. Use {known}.")
        elif request.left < least or (most is not None and request.left > most):
            name = request.name.decode().lower()
            reply = _error(f"ERR wrong number of arguments for '{name}' command")
        else:
            reply = command(self, request)
        request.discard()
        if reply:
            self.wire.send(reply)

    def get(self, request: Request) -> bytes:
        key = request.word()
        if not (value := self._values.pin(key)):
            return _NILS[self._protocol]
        try:
            if value.record and key.endswith(Part.RECORD):  # only an imported chunk has one
                return _bulk(value.record)
            self.wire.send(b"$%d\r\n" % value.nbytes, *value.payload, CRLF)
        finally:
            self._values.release(value)
        return b""

    def set(self, request: Request) -> bytes:
        if request.left > 2:
            return _error("ERR SET takes no options here. For expiry, give the store --ttl-s.")
        key, nbytes = request.word(), request.length()
        try:
            self._values.require_fit(nbytes)
        except EntryTooLargeError as error:
            notices.warn(f"Dropping a RESP client. {error}")
            self.wire.send(_error(f"OOM {error}"))
            self.wire.skip(nbytes + len(CRLF))  # a client reads only once it has written
            self.is_open = False
            return b""
        # The redis:// client asks only whether the record exists, so that has to go first.
        is_stored = self._values.receive(key, self.wire, nbytes, end=CRLF, after=_payload_of(key))
        return _OK if is_stored else _NILS[self._protocol]

    def exists(self, request: Request) -> bytes:
        keys = request.words()
        for payload in filter(None, map(_payload_of, keys)):
            self._values.prefetch(payload)
        return b":%d\r\n" % sum(map(self._values.exists, keys))

    def delete(self, request: Request) -> bytes:
        count, failure = 0, ""
        for key in request.words():
            try:
                count += self._values.delete(key)
            except DiskError as error:
                failure = printable(str(error))
        return _error(f"ERR {failure}") if failure else b":%d\r\n" % count

    def auth(self, request: Request) -> bytes:
        *user, password = request.words()
        if self._password is None and not user:
            return _error("ERR This store has no password. Send none, or set resp_password.")
        return _OK if self._admit(user[0] if user else b"default", password) else _WRONG_PASSWORD

    def _admit(self, user: bytes, password: bytes) -> bool:
        wanted = password if self._password is None else os.fsencode(self._password)
        # Digests, so that the time taken does not tell the password's length either.
        is_right = hmac.compare_digest(digest_of(password), digest_of(wanted))
        if is_right := is_right and user == b"default":
            self.is_admitted = True
        return is_right

    def hello(self, request: Request) -> bytes:
        protocol, *options = request.words() or [b"%d" % self._protocol]
        if protocol not in (b"2", b"3"):
            return _error("NOPROTO unsupported protocol version")
        while options:
            match [options[0].upper(), *options[1:]]:
                case [b"AUTH", user, password, *options]:
                    if not self._admit(user, password):
                        return _WRONG_PASSWORD
                case [b"SETNAME", _, *options]:
                    pass
                case _:
                    return _error("ERR HELLO takes only the options AUTH and SETNAME")
        if not self.is_admitted:
            return _NO_AUTH
        self._protocol = int(protocol)
        facts = {
            b"server": _bulk(b"kvferry"),
            b"version": _bulk(_VERSION),
            b"proto": b":%d\r\n" % self._protocol,
            b"mode": _bulk(b"standalone"),
            b"role": _bulk(b"master"),
        }
        head = b"%%%d\r\n" % len(facts) if self._protocol == 3 else b"*%d\r\n" % (2 * len(facts))
        return head + b"".join(_bulk(name) + fact for name, fact in facts.items())

    def ping(self, request: Request) -> bytes:
        return _bulk(request.word()) if request.left else b"+PONG\r\n"

    def select(self, request: Request) -> bytes:
        return _OK if request.word() == b"0" else _error("ERR There is only database 0. Use that.")

    def client(self, request: Request) -> bytes:
        is_label = request.word().upper() in (b"SETINFO", b"SETNAME")
        return _OK if is_label else _error("ERR unknown subcommand. Use SETINFO or SETNAME.")

    def quit(self, request: Request) -> bytes:
        self.is_open = False
        return _OK


# With the least and the most words that may follow each.
_COMMANDS: dict[bytes, tuple[Callable[[_Session, Request], bytes], int, int | None]] = {
    b"GET": (_Session.get, 1, 1),
    b"SET": (_Session.set, 2, None),
    b"EXISTS": (_Session.exists, 1, None),
    b"DEL": (_Session.delete, 1, None),
    b"AUTH": (_Session.auth, 1, 2),
    b"HELLO": (_Session.hello, 0, 6),
    b"PING": (_Session.ping, 0, 1),
    b"ECHO": (_Session.ping, 1, 1),
    b"SELECT": (_Session.select, 1, 1),
    b"CLIENT": (_Session.client, 1, None),
    b"QUIT": (_Session.quit, 0, None),
}

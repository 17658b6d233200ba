"""Opening a connection: who may connect, which version is spoken, and proof of the token."""

import contextlib
import hmac
import itertools
import os
import socket
import struct
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from blake3 import blake3

from kvferry.errors import AuthError, PeerError, ProtocolError, SettingsError
from kvferry.settings import Settings, Tokens
from kvferry.transfer.address import Address, UnixAddress, is_loopback
from kvferry.transfer.channel import Channel, load_tls, timeout_error
from kvferry.transfer.protocol import (
    MAX_HANDSHAKE_BYTES,
    NEWEST_VERSION,
    OLDEST_VERSION,
    Challenge,
    Hello,
    Proof,
    Welcome,
)

SAME_TOKEN = "Set the same KVFERRY_TOKEN on both sides."
_SIGNATURE_BYTES = 16


def process_name() -> str:
    """How the names of this process's agents begin."""
    return f"{socket.gethostname()}-{os.getpid()}-"


def sign(tokens: Tokens, purpose: str, data: bytes) -> bytes:
    """One signature for each token, end to end."""
    context = f"kvferry 1 {purpose}"
    keys = (blake3(os.fsencode(token), derive_key_context=context).digest() for token in tokens)
    return b"".join(blake3(data, key=key).digest(_SIGNATURE_BYTES) for key in keys)


def share_a_token(theirs: bytes, ours: bytes) -> bool:
    """Whether two results of `sign` have a signature in common, or are both empty."""
    if len(theirs) not in (_SIGNATURE_BYTES, 2 * _SIGNATURE_BYTES):
        return not theirs and not ours
    size = _SIGNATURE_BYTES
    parts = ([side[at : at + size] for at in range(0, len(side), size)] for side in (theirs, ours))
    return any(itertools.starmap(hmac.compare_digest, itertools.product(*parts)))


def peer_credentials(channel: Channel) -> tuple[int, int]:
    """The process and user ids behind a Unix socket. The first is 0 across pid namespaces."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0, os.geteuid()  # such systems have no abstract sockets and no cma
    raw = channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", raw)
    return pid, uid


def _require_same_user(channel: Channel, address: Address) -> None:
    """An abstract socket has no file whose permissions could do this."""
    is_abstract = isinstance(address, UnixAddress) and address.is_abstract
    if is_abstract and peer_credentials(channel)[1] != os.geteuid():
        raise AuthError(
            f"{address} admits only its own user. To admit another, listen on a unix:///PATH "
            "with socket_group set, or on tcp://."
        )


def _requires_tls(settings: Settings, on_loopback: bool) -> bool:
    """Return whether this side requires TLS on a TCP connection."""
    return not on_loopback if settings.tls is None else settings.tls


def preload_tls(settings: Settings, ips: Iterable[str]) -> None:
    """Load TLS if connections on or to `ips` need it, so that no handshake waits for the compiler.

    Raises SettingsError if OpenSSL is missing.
    """
    if not any(_requires_tls(settings, is_loopback(ip)) for ip in ips):
        return
    try:
        load_tls()
    except SettingsError as error:
        raise SettingsError(
            f"{error} To send TCP unencrypted instead, set tls=false on both sides."
        ) from None


def _transcript(hello: Hello, challenge: Challenge) -> bytes:
    offered = hello.oldest_version, hello.newest_version, hello.nonce, hello.tls
    return msgspec.msgpack.encode((*offered, challenge.version, challenge.nonce, challenge.tls))


def _proof(tokens: Tokens, side: str, hello: Hello, challenge: Challenge) -> bytes:
    transcript = _transcript(hello, challenge)
    return sign(tokens, f"{side} proof", transcript) if challenge.needs_token else b""


def _tls_key(
    tokens: Tokens, side: str, proof: bytes, hello: Hello, challenge: Challenge, welcome: Welcome
) -> bytes:
    """From a token that the other side's `proof` shows it to have. It covers all that was said."""
    shared = [one for one in tokens if share_a_token(proof, _proof((one,), side, hello, challenge))]
    said = _transcript(hello, challenge) + msgspec.msgpack.encode(welcome)
    return min(sign((token,), "tls", said) for token in shared)


def dial(
    address: Address, settings: Settings, watch: Callable[[Channel], None] = lambda _: None
) -> tuple[Channel, Welcome]:
    """Connects and shakes hands. `watch` sees the channel before anything can block on it."""
    channel = _connect(address, settings, watch)
    try:
        _require_same_user(channel, address)
        return channel, _introduce(channel, settings)
    except BaseException:
        channel.close()
        raise


def _connect(address: Address, settings: Settings, watch: Callable[[Channel], None]) -> Channel:
    try:
        targets = [
            (family, target)
            for family, target in address.resolve()
            if family == socket.AF_UNIX or settings.token or is_loopback(target[0])
        ]
        ips = [target[0] for family, target in targets if family != socket.AF_UNIX]
        preload_tls(settings, ips)
        for family, target in targets[:-1]:
            with contextlib.suppress(OSError):
                return _open(address, family, target, settings.timeout_s, watch)
        if targets:
            return _open(address, *targets[-1], settings.timeout_s, watch)
    except PermissionError:
        raise AuthError(f"This user may not open {address}. Set socket_group there.") from None
    except BlockingIOError:
        raise timeout_error(str(address), settings.timeout_s) from None
    except OSError as error:
        raise PeerError(
            f"Cannot reach {address}: {error.strerror}. "
            "Check the address, and that its process is running."
        ) from None
    raise AuthError(f"{address} is beyond loopback, so it needs a token. {SAME_TOKEN}")


def _open(
    address: Address,
    family: socket.AddressFamily,
    target: Any,
    timeout_s: float,
    watch: Callable[[Channel], None],
) -> Channel:
    channel = Channel(socket.socket(family), str(address), timeout_s)
    try:
        watch(channel)
        channel.socket.connect(target)
    except BaseException:
        channel.close()
        raise
    channel.tune_for_loopback()
    return channel


def _introduce(channel: Channel, settings: Settings) -> Welcome:
    tokens = settings.tokens
    requires_tls = not channel.is_local and _requires_tls(settings, channel.is_on_this_host())
    hello = Hello(OLDEST_VERSION, NEWEST_VERSION, os.urandom(16), requires_tls)
    with contextlib.suppress(PeerError):  # a full server may have said so and gone already
        channel.send(hello)
    challenge = channel.expect(Challenge, limit=MAX_HANDSHAKE_BYTES)
    if not OLDEST_VERSION <= challenge.version <= NEWEST_VERSION:
        raise ProtocolError(f"{channel.label} chose the unknown version {challenge.version}.")
    if challenge.needs_token and not tokens:
        raise AuthError(f"{channel.label} needs a token. {SAME_TOKEN}")
    if (requires_tls or challenge.tls) and not (challenge.tls and challenge.needs_token):
        raise AuthError(f"{channel.label} cannot encrypt, as it has no token. {SAME_TOKEN}")
    proof = Proof(_proof(tokens, "client", hello, challenge))
    welcome = channel.call(proof, Welcome, limit=MAX_HANDSHAKE_BYTES)
    if challenge.needs_token:
        trusted = share_a_token(welcome.proof, _proof(tokens, "server", hello, challenge))
    else:
        trusted = channel.is_on_this_host()
    if not trusted:
        raise AuthError(f"{channel.label} did not prove that it has the token. {SAME_TOKEN}")
    if challenge.tls:
        key = _tls_key(tokens, "server", welcome.proof, hello, challenge, welcome)
        channel.encrypt(key, is_client=True)
    return welcome


def admit(channel: Channel, address: Address, settings: Settings, welcome: Welcome) -> None:
    """The listener's side. The client proves itself first, so a stranger learns nothing."""
    channel.tune_for_loopback()
    hello: Hello = channel.receive(Hello, limit=MAX_HANDSHAKE_BYTES)
    _require_same_user(channel, address)
    version = min(hello.newest_version, NEWEST_VERSION)
    if version < max(hello.oldest_version, OLDEST_VERSION):
        raise ProtocolError(
            f"The client speaks protocol versions {hello.oldest_version} to {hello.newest_version}"
            f", and the server {OLDEST_VERSION} to {NEWEST_VERSION}. Upgrade the older one."
        )
    tokens = settings.tokens
    needs_token = bool(tokens) and not channel.is_local
    tls = needs_token and (hello.tls or _requires_tls(settings, channel.is_on_this_host()))
    challenge = Challenge(version, os.urandom(16), needs_token, tls)
    answer = channel.call(challenge, Proof, limit=MAX_HANDSHAKE_BYTES)
    if not share_a_token(answer.proof, _proof(tokens, "client", hello, challenge)):
        raise AuthError(f"The token was refused. {SAME_TOKEN}")
    welcome = msgspec.structs.replace(
        welcome,
        proof=_proof(tokens, "server", hello, challenge),
        boot_address=welcome.boot_address if channel.is_local else 0,
    )
    channel.send(welcome)
    if tls:
        key = _tls_key(tokens, "client", answer.proof, hello, challenge, welcome)
        channel.encrypt(key, is_client=False)

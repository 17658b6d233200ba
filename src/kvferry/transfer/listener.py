"""Binding an address: private by default, and never on top of someone else."""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kvferry.errors import AddressInUseError, SettingsError
from kvferry.settings import Settings
from kvferry.transfer.address import Address, TcpAddress, UnixAddress, is_loopback
from kvferry.transfer.channel import close_on_fork
from kvferry.transfer.handshake import preload_tls

_BACKLOG = 1024


def private_address(seed: bytes | None = None) -> UnixAddress:
    """An address for this user on this host, new unless `seed` is the same.

    On Linux it vanishes with its process.
    """
    name = f"kvferry-{(seed or os.urandom(8)).hex()}"
    return UnixAddress(f"@{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}")


def reject_unused_listener_settings(addresses: Sequence[Address], settings: Settings) -> None:
    """Raise SettingsError for an explicit setting that applies to none of `addresses`."""
    has_port = any(isinstance(address, TcpAddress) for address in addresses)
    has_socket_file = any(
        isinstance(address, UnixAddress) and not address.is_abstract for address in addresses
    )
    if not has_port and settings.get_explicit(["advertise_host"]):
        raise SettingsError("advertise_host has no effect without tcp://HOST:PORT in listen.")
    if not has_socket_file and settings.get_explicit(["socket_group"]):
        raise SettingsError("socket_group has no effect without unix:///PATH in listen.")


class Listener:
    def __init__(self, address: Address, settings: Settings, *, needs_token: bool = True) -> None:
        self.address = address
        self._file: tuple[Path, os.stat_result] | None = None
        with contextlib.ExitStack() as undo:
            try:
                family, target = address.resolve()[0]
                self.socket = close_on_fork(socket.socket(family))
                undo.callback(self.close)
                if isinstance(address, TcpAddress):
                    self._listen_on_port(target, bool(settings.token) or not needs_token)
                    if needs_token:
                        preload_tls(settings, [target[0]])
                elif address.is_abstract:
                    self.socket.bind(target)
                    self.socket.listen(_BACKLOG)
                else:
                    self._listen_on_file(Path(address.path), settings.socket_group)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise AddressInUseError(
                        f"{address} is taken. Stop what holds it, or choose another address."
                    ) from None
                raise SettingsError(
                    f"Cannot listen on {address}: {error.strerror}. Choose an address of this "
                    "host, or a folder that exists and that this user may write to."
                ) from None
            undo.pop_all()
        self.socket.setblocking(False)

    def _listen_on_port(self, target: tuple[str, int], may_be_public: bool) -> None:
        if not may_be_public and not is_loopback(target[0]):
            raise SettingsError(
                f"{self.address} is open beyond loopback, so it needs a token. "
                "Set the same secret KVFERRY_TOKEN here and on every peer."
            )
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(target)
        self.socket.listen(_BACKLOG)
        self.address = TcpAddress(*self.socket.getsockname()[:2])

    def _listen_on_file(self, path: Path, group: str | None) -> None:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            # Of two servers that start at once, one must not take the other's socket for stale.
            fcntl.flock(folder, fcntl.LOCK_EX)
            if _is_stale_socket(path):
                path.unlink()
            self.socket.bind(str(path))
            self._file = path, path.stat()
            path.chmod(0o660 if group else 0o600)  # nobody can connect before listen()
            if group:
                _give_to_group(path, group)
            self.socket.listen(_BACKLOG)
        finally:
            os.close(folder)

    def close(self) -> None:
        if self._file:
            path, ours = self._file
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), ours):
                    path.unlink()
        self.socket.close()


def _is_stale_socket(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED


def _give_to_group(path: Path, group: str) -> None:
    try:
        shutil.chown(path, group=int(group) if group.isdigit() else group)
    except (LookupError, PermissionError) as error:
        raise SettingsError(
            f"Cannot give the socket to the group {group!r}: {error}. Name one of this user's."
        ) from None

"""Finding a store and asking it small things, without loading the copy kernels."""

import os
import stat
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from kvferry.errors import PeerError, SettingsError
from kvferry.settings import Settings
from kvferry.store.messages import Clear, Cleared, Inquire, Report, namespace_id
from kvferry.transfer.address import MAX_PATH_BYTES, Address, parse_address
from kvferry.transfer.handshake import dial
from kvferry.transfer.protocol import Message

_SOCKET_NAME = "store.sock"


def default_address(*, create_folder: bool = False) -> Address:
    """Where this user's store on this host listens unless told otherwise."""
    folder = Path(tempfile.gettempdir()) / f"kvferry-{os.geteuid()}"
    if len(os.fsencode(folder / _SOCKET_NAME)) > MAX_PATH_BYTES:
        folder = Path("/tmp") / folder.name
    if create_folder:
        folder.mkdir(mode=0o700, exist_ok=True)
    if os.path.lexists(folder):
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o22:
            raise SettingsError(
                f"Another user could plant a store in {folder}. Remove it, or name an address."
            )
    return parse_address(f"unix://{folder / _SOCKET_NAME}")


def store_address(settings: Settings) -> Address:
    return default_address() if settings.store is None else parse_address(settings.store)


def status(settings: Settings) -> dict[str, Any]:
    return _call(settings, Inquire(), Report).status


def clear(settings: Settings, namespace: str | None) -> int:
    """Removes one namespace's entries, or every entry, and counts them."""
    request = Clear(None if namespace is None else namespace_id(namespace))
    return _call(settings, request, Cleared).entries


def _call[M: Message](settings: Settings, request: Message, kind: type[M]) -> M:
    address = store_address(settings)
    try:
        channel, _ = dial(address, settings)
    except PeerError as error:
        if settings.store is not None or type(error) is not PeerError:
            raise
        raise PeerError(
            f"No store is running at {address}. Start one with `kvferry serve`, or name an address."
        ) from None
    with closing(channel):
        return channel.call(request, kind)

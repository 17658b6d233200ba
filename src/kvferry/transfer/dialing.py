"""Opening a connection, with every failure of the peer or the network raised as a PeerError."""

from collections.abc import Callable

from kvferry.errors import ConnectionLimitError, KVFerryError, LimitError, PeerError
from kvferry.settings import Settings
from kvferry.transfer import handshake
from kvferry.transfer.address import Address
from kvferry.transfer.channel import Channel
from kvferry.transfer.protocol import Welcome


def dial(
    address: Address, settings: Settings, watch: Callable[[Channel], None]
) -> tuple[Channel, Welcome]:
    """Like `handshake.dial`, but a refusal or a reset always raises a PeerError."""
    try:
        return handshake.dial(address, settings, watch)
    except LimitError as error:  # the name that a full server sends, and that all releases know
        raise ConnectionLimitError(f"{address} refused the connection. {error}") from None
    except KVFerryError:
        raise
    except OSError as error:
        raise PeerError(
            f"Lost {address} during the handshake: {error.strerror}. "
            "Check that it is still running."
        ) from None

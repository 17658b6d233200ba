"""Every error that kvferry raises on purpose. Each message names a cause and a remedy."""


class KVFerryError(Exception):
    """The base of all the others."""


class SettingsError(KVFerryError, ValueError):
    """A setting or an address is unknown, malformed or unsafe."""


class LayoutError(KVFerryError, ValueError):
    """Memory has a shape, size or dtype that does not fit the job."""


class ReadOnlyError(LayoutError):
    """The target of a copy cannot be written."""


class BlockError(KVFerryError, ValueError):
    """A list of blocks is out of range, repeats a target, or has the wrong length."""


class BadKeyError(KVFerryError, TypeError):
    """Store keys are not a sequence of str or bytes."""


class LimitError(KVFerryError, ValueError):
    """A request is past one of the stated limits."""


class EntryTooLargeError(LimitError):
    """One entry is larger than the store's whole budget."""


class TicketError(KVFerryError, ValueError):
    """A ticket is damaged, forged, or was made for other content."""


class LeaseEndedError(TicketError):
    """The lease was used up, released or revoked, expired, or died with its owner."""


class TransferCancelledError(KVFerryError):
    """The transfer was cancelled, and its I/O has stopped."""


class ClosedError(KVFerryError, RuntimeError):
    """The agent, region or client was used after it was closed."""


class AddressInUseError(KVFerryError, OSError):
    """Something else holds the address to listen on."""


class LinkError(KVFerryError):
    """None of the allowed links works between the two sides."""


class DeviceError(KVFerryError, RuntimeError):
    """A GPU, its driver or Triton refused or failed."""


class PeerError(KVFerryError, ConnectionError):
    """The other side cannot be reached, or went away."""


class PeerTimeoutError(PeerError):
    """The other side made no progress within the timeout."""


class ConnectionLimitError(PeerError, LimitError):
    """The other side has as many connections as it accepts."""


class AuthError(PeerError):
    """One side did not admit the other."""


class ProtocolError(PeerError):
    """The other side sent something that the protocol does not allow."""


class TraceError(KVFerryError, ValueError):
    """A trace cannot be read, or one of its lines is not a request."""


class DiskError(KVFerryError, OSError):
    """The store's disk or bucket is full, failing or stuck. Its memory still serves."""


class FlushIncompleteError(DiskError):
    """A flush gave up on a stuck tier. The next flush covers the same puts."""


class UnsupportedModelError(KVFerryError, ValueError):
    """The model's cache cannot be reused exactly."""


def join_disk_errors(errors: list[DiskError]) -> DiskError:
    """Return one error with every message. It is incomplete if any of `errors` is."""
    is_incomplete = any(isinstance(error, FlushIncompleteError) for error in errors)
    error_type = FlushIncompleteError if is_incomplete else DiskError
    return error_type(" ".join(dict.fromkeys(map(str, errors))))

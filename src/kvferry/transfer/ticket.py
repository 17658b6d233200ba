"""Tickets: all that a reader needs to find an offer, as a string that can pass through routers."""

import base64
from typing import Annotated

import msgspec

from kvferry.errors import TicketError
from kvferry.settings import Seconds, Tokens
from kvferry.transfer.handshake import SAME_TOKEN, share_a_token, sign
from kvferry.transfer.protocol import Id

MAX_TICKET_CHARS = 2048
MAX_ADDRESSES = 8

_PREFIX = "kvf1"

Addresses = Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_ADDRESSES)]


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    addresses: Addresses
    boot: Id
    lease: Id
    ttl_s: Seconds


def _to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _from_text(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def _signature(payload: str, tokens: Tokens) -> bytes:
    return sign(tokens, "ticket", payload.encode())


def _is_signed(payload: str, signature: str, tokens: Tokens) -> bool:
    try:
        theirs = _from_text(signature)
    except ValueError:
        return False
    return _to_text(theirs) == signature and share_a_token(theirs, _signature(payload, tokens))


def write_ticket(ticket: Ticket, tokens: Tokens) -> str:
    return seal(_PREFIX, ticket, tokens)


def read_ticket(text: str, tokens: Tokens) -> Ticket:
    return unseal(_PREFIX, text, Ticket, tokens, MAX_TICKET_CHARS)


def seal(prefix: str, content: msgspec.Struct, tokens: Tokens) -> str:
    payload = _to_text(msgspec.msgpack.encode(content))
    return f"{prefix}.{payload}.{_to_text(_signature(payload, tokens))}".rstrip(".")


def unseal[T](prefix: str, text: object, kind: type[T], tokens: Tokens, max_chars: int) -> T:
    damaged = "This is not a kvferry ticket, or it is damaged. Pass it on unchanged."
    if not isinstance(text, str) or len(text) > max_chars or not text.isascii():
        raise TicketError(damaged)
    found, _, rest = text.strip().partition(".")
    payload, _, signature = rest.partition(".")
    if found != prefix:
        raise TicketError(damaged)
    if not _is_signed(payload, signature, tokens):
        raise TicketError(f"The ticket was altered, or signed with another token. {SAME_TOKEN}")
    try:
        return msgspec.msgpack.decode(_from_text(payload), type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise TicketError(damaged) from None

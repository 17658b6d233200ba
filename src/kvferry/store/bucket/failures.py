"""Classifying a failed S3 request by its exception type, HTTP status and S3 error code.

obstore has exception types for a few statuses only, uses none of them for a listing, and sets no
attributes. The status is a field of the Rust error, whose debug form ends the exception's text with
one field on each line. Only those fields are read: the message before them quotes the path and the
server's response unescaped.
"""

import enum
import re
from http import HTTPStatus

from kvferry.store.bucket.layout import ROOT

_DEBUG_HEADING = "\n\nDebug source:\n"
_S3_CODE = re.compile(r"<Code>([A-Z][a-z][A-Za-z]{1,40})</Code>")
_URI = re.compile(r"^ +uri: Some\(\n +(\S+),$", re.MULTILINE)

# By name, since a forked child has its own copies of obstore's classes.
_STATUS_BY_TYPE = {
    "FileNotFoundError": HTTPStatus.NOT_FOUND,
    "PermissionDeniedError": HTTPStatus.FORBIDDEN,
    "UnauthenticatedError": HTTPStatus.UNAUTHORIZED,
}
_TRANSIENT_CLIENT_STATUSES = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS,
}
_PERMANENT_SERVER_STATUSES = {HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.INSUFFICIENT_STORAGE}
# S3 sends these with status 400, though the same request may succeed later.
_TRANSIENT_CODES = {"ExpiredToken", "IncompleteBody", "RequestTimeout"}

_CHECK_SERVER = "Check AWS_ENDPOINT_URL, AWS_REGION and the network."
_CHECK_KEYS = (
    "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, and that they may "
    "list, read, write and delete there."
)
_REMEDY_BY_CODE = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "RequestTimeTooSkewed": "Set this host's clock.",
    "ExpiredToken": _CHECK_KEYS,
    "InvalidToken": _CHECK_KEYS,
    "SlowDown": "Lower the request rate on this prefix.",
}


class FailureKind(enum.Enum):
    """Why a request failed. The value describes it to the user."""

    ERROR_RESPONSE = "the server answered"
    REDIRECT = "the server redirects to another endpoint or region"
    TIMEOUT = "the server does not answer in time"
    NO_CREDENTIALS = "no credentials were found"
    CONNECTION = "the server cannot be reached, or does not speak S3"


class BucketError(Exception):
    """A failed request. It holds no text of the response, which may quote the credentials.

    `status` is the HTTP status of an ERROR_RESPONSE, and `code` is its S3 error code.
    """

    def __init__(self, kind: FailureKind, status: int | None = None, code: str = "") -> None:
        super().__init__(f"{kind.value} {status or ''} {code}".strip())
        self.kind = kind
        self.status = status
        self.code = code

    @property
    def is_denied(self) -> bool:
        """Whether the server rejected the credentials or their permissions."""
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later with no action by the operator."""
        if self.status is None:
            return self.kind is not FailureKind.REDIRECT
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return self.status not in _PERMANENT_SERVER_STATUSES
        return self.status in _TRANSIENT_CLIENT_STATUSES or self.code in _TRANSIENT_CODES

    @property
    def remedy(self) -> str:
        if self.code in _REMEDY_BY_CODE:
            return _REMEDY_BY_CODE[self.code]
        if self.is_denied or self.kind is FailureKind.NO_CREDENTIALS:
            return _CHECK_KEYS
        return _CHECK_SERVER


def classify_error(error: BaseException) -> BucketError:
    """Return the BucketError for an exception that obstore raised."""
    fields = str(error).rpartition(_DEBUG_HEADING)[2]
    if _is_credential_request(fields):
        return BucketError(FailureKind.NO_CREDENTIALS)
    status = _STATUS_BY_TYPE.get(type(error).__name__) or _get_field(fields, "status")
    if status:
        code = _S3_CODE.search(fields)
        return BucketError(FailureKind.ERROR_RESPONSE, int(status), code[1] if code else "")
    if _get_field(fields, "inner") == "BareRedirect":
        return BucketError(FailureKind.REDIRECT)
    if _get_field(fields, "kind") == "Timeout":
        return BucketError(FailureKind.TIMEOUT)
    return BucketError(FailureKind.CONNECTION)


def _get_field(fields: str, name: str) -> str | None:
    """Return the first field called `name` whose value is a number or a plain enum variant."""
    match = re.search(rf"^ +{name}: (\w+),$", fields, re.MULTILINE)
    return match[1] if match else None


def _is_credential_request(fields: str) -> bool:
    """Return whether the failed request named neither a path below ROOT nor a bulk delete."""
    uri = _URI.search(fields)
    return uri is not None and ROOT not in uri[1] and not uri[1].endswith("?delete")

"""The classification of the errors that obstore raises for a loopback server's responses."""

import http.server
import os
import threading
from datetime import timedelta

import pytest
from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store

from benchmarks.processes import HOST
from kvferry.store.bucket.failures import FailureKind, classify_error
from kvferry.store.bucket.layout import ROOT

# Both imitate what obstore writes for other failures.
MISLEADING_PREFIX = "credentials/api/token/TimedOut"
MISLEADING_MESSAGE = "status code: 404 AssumeRole\n\nDebug source:\n    status: 416,\n"
REQUESTS = {
    "get": lambda client: client.get_range("path", start=0, end=1),
    "put": lambda client: client.put("path", b"", use_multipart=False),
    "list": lambda client: client.list("path").collect(),
    "delete": lambda client: client.delete(["path"]),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, code = self.server.response
        if code == "no response":
            self.rfile.read()
        if status:
            body = f"<Error><Code>{code}</Code><Message>{MISLEADING_MESSAGE}</Message></Error>"
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    do_PUT = do_POST = do_GET  # noqa: N815


@pytest.fixture
def classify_response(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", HOST)

    def classify(request_name, status, code, timeout_s=30):
        server.response = status, code
        client = S3Store(
            "cache",
            prefix=f"{MISLEADING_PREFIX}/{ROOT}",
            endpoint=f"http://{HOST}:{server.server_port}",
            access_key_id="key",
            secret_access_key="secret",
            client_options={"allow_http": True, "timeout": timedelta(seconds=timeout_s)},
            retry_config={"max_retries": 0},
        )
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises((BaseError, FileNotFoundError)) as raised:
            REQUESTS[request_name](client)
        return classify_error(raised.value)

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        yield classify


@pytest.mark.parametrize(
    ("status", "code", "is_transient"),
    [
        (503, "SlowDown", True),
        (429, "TooManyRequests", True),
        (400, "RequestTimeout", True),
        (400, "EntityTooLarge", False),
        (403, "AccessDenied", False),
        (404, "NoSuchBucket", False),
        (507, "InsufficientStorage", False),
    ],
)
def test_status_and_code_classify_a_response(classify_response, status, code, is_transient):
    for request_name in REQUESTS:
        error = classify_response(request_name, status, code)
        assert (error.status, error.code, error.is_transient) == (status, code, is_transient)


@pytest.mark.parametrize(
    ("status", "code", "timeout_s", "kind", "is_transient"),
    [
        (None, "", 30, FailureKind.CONNECTION, True),
        (None, "no response", 0.1, FailureKind.TIMEOUT, True),
        (301, "PermanentRedirect", 30, FailureKind.REDIRECT, False),
    ],
)
def test_failures_without_a_status(classify_response, status, code, timeout_s, kind, is_transient):
    error = classify_response("get", status, code, timeout_s)
    assert (error.kind, error.status, error.is_transient) == (kind, None, is_transient)


def test_a_credential_providers_status_is_not_the_buckets():
    fields = "  uri: Some(\n    http://provider.invalid/latest/api/token,\n  ),\n  status: 404,\n"
    error = classify_error(GenericError(f"Generic S3 error\n\nDebug source:\n{fields}"))
    assert (error.kind, error.status) == (FailureKind.NO_CREDENTIALS, None)

"""Requests to a bucket. All calls to obstore are here."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import numpy as np

from kvferry.errors import SettingsError
from kvferry.native.jit import Bytes
from kvferry.settings import parse_bucket
from kvferry.store.bucket.failures import BucketError, classify_error
from kvferry.store.bucket.layout import PACKS, ROOT, first_path
from kvferry.store.bucket.library import import_obstore
from kvferry.store.lower.tier import DELETE_PATIENCE, FLUSH_PATIENCE

if TYPE_CHECKING:
    from obstore.store import S3Store

# obstore panics on a line break or a space in these, and a secret from a file often ends in one.
_VARIABLES = {
    "access_key_id": ["AWS_ACCESS_KEY_ID"],
    "secret_access_key": ["AWS_SECRET_ACCESS_KEY"],
    "session_token": ["AWS_SESSION_TOKEN"],
    "region": ["AWS_REGION", "AWS_DEFAULT_REGION"],
    "aws_endpoint_url_s3": ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"],
}
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(?::(\d{1,5}))?(/[\w./-]*)?", re.ASCII)


class Bucket:
    """Thread-safe. Paths are below ROOT. Every method has a deadline, and raises BucketError."""

    def __init__(self, address: str, patience_s: float) -> None:
        obstore = import_obstore()
        name, prefix = parse_bucket(address)
        self.address = address
        self._base_error: type[Exception] = obstore.exceptions.BaseError
        store_class: type[S3Store] = obstore.store.S3Store

        def client(patience: int) -> "S3Store":
            return store_class(
                name,
                prefix=f"{prefix}/{ROOT}".lstrip("/"),
                config=config,
                # Plain HTTP still takes an endpoint that asks for it.
                client_options={
                    "allow_http": True,
                    "timeout": timedelta(seconds=patience * patience_s),
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=patience_s)},
            )

        config = _config()
        try:
            self._brisk, self._patient = client(DELETE_PATIENCE), client(FLUSH_PATIENCE)
        except (self._base_error, ValueError):
            raise SettingsError(
                "The AWS_* variables are incomplete or malformed. Set both AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY or neither, and check the others."
            ) from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A Rust panic, as when a resolver thread cannot start, has no importable class. It is
            # not an Exception, so it would end the calling thread.
            is_panic = type(error).__name__ == "PanicException"
            if is_panic or isinstance(error, self._base_error | OSError):
                raise classify_error(error) from None
            raise

    def sizes(self, folder: str, after: str | None = None) -> dict[str, int]:
        """By path, in rising order."""
        with self._asking():
            pages = self._brisk.list(folder, offset=after, chunk_size=1000)
            return dict(sorted((each["path"], each["size"]) for page in pages for each in page))

    def check(self) -> None:
        """That it can be listed. A write could create a bucket."""
        self.sizes(PACKS, first_path(PACKS, 1 << 63))

    def read(self, path: str, start: int, stop: int) -> Bytes | None:
        """Less if the object ends sooner, and None if it is gone."""
        data: Any = b""
        try:
            with self._asking():
                if start < stop:
                    data = self._brisk.get_range(path, start=start, end=stop)
        except BucketError as error:
            if error.status == HTTPStatus.NOT_FOUND and error.code == "NoSuchKey":
                return None
            if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
        return np.frombuffer(data, np.uint8)

    def write(self, path: str, data: memoryview | bytes, *, is_large: bool = False) -> None:
        """In one request, so that a writer that dies leaves nothing behind."""
        with self._asking():
            client = self._patient if is_large else self._brisk
            client.put(path, data, use_multipart=False)

    def written_s(self, path: str) -> float:
        """By the bucket's clock, in whole seconds."""
        with self._asking():
            return self._brisk.head(path)["last_modified"].timestamp()

    def remove(self, paths: list[str]) -> None:
        with self._asking():
            self._patient.delete(paths)


def _config() -> Any:
    config = {}
    for key, names in _VARIABLES.items():
        if not (name := next((each for each in names if os.environ.get(each, "").strip()), None)):
            continue
        value = config[key] = os.environ[name].strip()
        url = _ENDPOINT.fullmatch(value)
        if "ENDPOINT" in name and (not url or int(url[2] or 0) >= 1 << 16):
            raise SettingsError(f"Write {name} like https://HOST or http://HOST:PORT.")
        if not re.fullmatch(r"[!-~]+", value):
            raise SettingsError(f"{name} holds a space or an odd character. Set it again.")
    return config

"""Digests of checkpoint files, cached across starts for as long as a file is unchanged."""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from kvferry.kv.keys import field

_DIGEST_BYTES = 32
_TIMESTAMP_BYTES = 8
_MAX_ENTRY_BYTES = 4096
_SETTLED_NS = 2 * 10**9  # a second write within one tick of a file's clock would leave no trace
_READ_BYTES = 16 << 20
_MAX_ATTEMPTS = 3


class FileDigest(NamedTuple):
    digest: bytes
    rewritten_ns: int = 0
    """The file's ctime when `digest` replaced a different cached digest, or 0 if it never did."""


class _FileVersion(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class _FileChangedError(OSError):
    """The file's version after a read differs from its version before it."""


def files_digest(paths: Iterable[Path]) -> bytes:
    """Covers each file's name and content, but not its folder. Raises OSError."""
    fields = (field(path.name, get_file_digest(path).digest) for path in sorted(paths))
    return blake3(b"".join(fields)).digest()


def get_file_digest(path: Path) -> FileDigest:
    """Return the digest of the content of `path`, reading the file unless the digest is cached.

    A read during which only the ctime changes, as after a chmod, is repeated.
    Raises OSError if the file is unreadable or is written during the read.
    """
    path = path.resolve()
    version = _get_version(path)
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return _get_version_digest(path, version)
        except _FileChangedError:
            current_version = _get_version(path)
            if current_version._replace(ctime_ns=version.ctime_ns) != version:
                raise
            version = current_version
    return _get_version_digest(path, version)


def _get_version(path: Path) -> _FileVersion:
    status = path.stat()
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _get_version_digest(path: Path, version: _FileVersion) -> FileDigest:
    if time.time_ns() - version.ctime_ns < _SETTLED_NS:
        return _load_digest(path, version, is_settled=False)
    return _load_settled_digest(path, version)


@functools.lru_cache(maxsize=4096)
def _load_settled_digest(path: Path, version: _FileVersion) -> FileDigest:
    return _load_digest(path, version, is_settled=True)


def _load_digest(path: Path, version: _FileVersion, *, is_settled: bool) -> FileDigest:
    """Return the digest in the cache entry of `path`, first updating an entry that is stale.

    The entry for a file that is not settled matches no version, so it only records the content.
    """
    with contextlib.ExitStack() as stack:
        try:
            entry_file = stack.enter_context(_get_entry_path(path).open("a+b", buffering=0))
            fcntl.flock(entry_file, fcntl.LOCK_EX)  # of an engine's ranks, only one reads the file
            entry = os.pread(entry_file.fileno(), _MAX_ENTRY_BYTES, 0)
        except (OSError, RuntimeError):  # no home directory, or a read-only one
            return FileDigest(_read_digest(path, version))
        cached = _decode_entry(entry)
        if is_settled and entry == _encode_entry(cached, version):
            return cached
        digest = _read_digest(path, version)
        if digest == cached.digest:
            result = cached
        else:
            result = FileDigest(digest, rewritten_ns=version.ctime_ns if entry else 0)
        with contextlib.suppress(OSError):
            entry_file.truncate(0)
            entry_file.write(_encode_entry(result, version if is_settled else ()))
        return result


def _encode_entry(file_digest: FileDigest, version: tuple[int, ...]) -> bytes:
    """Return the digest, a checksum that binds it to `version`, and a nonzero `rewritten_ns`."""
    digest, rewritten_ns = file_digest
    timestamp = rewritten_ns.to_bytes(_TIMESTAMP_BYTES) if rewritten_ns else b""
    checksum = blake3(digest + repr(tuple(version)).encode() + timestamp).digest()
    return digest + checksum + timestamp


def _decode_entry(entry: bytes) -> FileDigest:
    timestamp = entry[2 * _DIGEST_BYTES :][:_TIMESTAMP_BYTES]
    return FileDigest(entry[:_DIGEST_BYTES], int.from_bytes(timestamp))


def _get_entry_path(path: Path) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    directory = Path(cache_home, "kvferry", "digests")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory / blake3(os.fsencode(path)).hexdigest(16)


def _read_digest(path: Path, version: _FileVersion) -> bytes:
    # Read rather than mapped: a mapped file that shrinks kills the process.
    hasher = blake3(max_threads=blake3.AUTO)
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            hasher.update(chunk)
    if _get_version(path) != version:
        raise _FileChangedError(f"{path} changed while it was being read")
    return hasher.digest()

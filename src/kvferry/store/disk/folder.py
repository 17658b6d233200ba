"""The tier's folder and its files. Apart from reading data, all file I/O is here."""

import errno
import fcntl
import math
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvferry.errors import SettingsError
from kvferry.native.jit import Bytes, Ints
from kvferry.store.lower.records import RECORD, Records

FORMAT = 1
BLOCK_BYTES = 4096
INDEX, DATA = "index", "data"

# The version is in the names, where no damage to a file's bytes can change it.
_MARKER = f"kvferry-format-{FORMAT}"
_ANY_FORMAT = re.compile(r"kvferry-format-(\d+)(?:\..*)?")
_SEGMENT_FILE = re.compile(rf"{_MARKER}\.([0-7][0-9a-f]{{15}})\.(0[0-9a-f]{{15}})\.(index|data)")
_DIRECT = getattr(os, "O_DIRECT", 0)

_folders: "weakref.WeakSet[Folder]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child would keep a folder locked after its store has died."""
    for folder in list(_folders):
        folder.close()


os.register_at_fork(after_in_child=_close_inherited)


def whole_blocks(nbytes: int) -> int:
    return nbytes + -nbytes % BLOCK_BYTES


class WritebackError(OSError):
    """An fsync failed. The kernel may have dropped the dirty pages, and will not say so again."""


class SegmentId(NamedTuple):
    namespace: int
    number: int

    def file(self, kind: str) -> str:
        return f"{_MARKER}.{self.namespace:016x}.{self.number:016x}.{kind}"

    @property
    def seed(self) -> int:
        return self.namespace ^ self.number


class Folder:
    """Locked until it is closed or its process dies. Methods raise OSError."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            with ExitStack() as undo:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                undo.callback(os.close, self._fd)
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._require_ours()
                undo.pop_all()
        except BlockingIOError:
            raise SettingsError(
                f"Another store is using {self.path}. Stop it, or give --disk another folder."
            ) from None
        except OSError as error:
            raise SettingsError(
                f"Cannot use {self.path}: {error.strerror}. Give --disk a folder of your own."
            ) from None
        _folders.add(self)
        with suppress(OSError), self._opened(_MARKER, os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
            pass  # on a full or read-only disk, the store starts all the same

    def _require_ours(self) -> None:
        names = {path.name for path in self.path.iterdir()} - {"lost+found"}
        ours = [match for name in names if (match := _ANY_FORMAT.fullmatch(name))]
        if (newest := max((int(match[1]) for match in ours), default=FORMAT)) > FORMAT:
            raise SettingsError(
                f"{self.path} has format {newest}, and this release knows only format {FORMAT}. "
                "Upgrade kvferry, or give --disk another folder."
            )
        owners = {(self.path / match[0]).lstat().st_uid for match in ours}
        if names and owners != {os.geteuid()}:
            raise SettingsError(
                f"{self.path} holds files that are not this user's store, such as {min(names)!r}. "
                "Give --disk a new or empty folder."
            )

    def segments(self) -> list[SegmentId]:
        """Oldest first, including those that have lost one of their files."""
        matches = filter(None, (_SEGMENT_FILE.fullmatch(path.name) for path in self.path.iterdir()))
        found = {SegmentId(int(match[1], 16), int(match[2], 16)) for match in matches}
        return sorted(found, key=lambda segment: segment.number)

    def stat_file(self, segment: SegmentId, kind: str) -> os.stat_result:
        return os.stat(segment.file(kind), dir_fd=self._fd, follow_symlinks=False)

    def set_used_time(self, segment: SegmentId, time_ns: int) -> None:
        """Store a segment's last use as the modification time of its data file."""
        os.utime(segment.file(DATA), ns=(time_ns, time_ns), dir_fd=self._fd, follow_symlinks=False)

    def get_available_bytes(self) -> float:
        """Return the file system's free space: 0 with no inodes left, infinite if unreported."""
        usage = os.fstatvfs(self._fd)
        if usage.f_files and usage.f_favail < len((DATA, INDEX)):
            return 0
        return usage.f_bavail * usage.f_frsize if usage.f_blocks else math.inf

    @contextmanager
    def reading_data(self, segment: SegmentId) -> Iterator[int]:
        with self._opened(segment.file(DATA), os.O_RDONLY | _DIRECT) as fd:
            yield fd

    def read_records(self, segment: SegmentId, limit_bytes: int) -> Records:
        with self._opened(segment.file(INDEX), os.O_RDONLY) as fd:
            data = _read_all(fd, min(limit_bytes, os.fstat(fd).st_size), 0)
        return np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)

    def write(self, segment: SegmentId, kind: str, data: Bytes, offset: int, direct: bool) -> None:
        flags = os.O_WRONLY | os.O_CREAT | (_DIRECT if direct else 0)
        with self._opened(segment.file(kind), flags) as fd:
            _write_all(fd, data, offset)

    def erase(self, segment: SegmentId, positions: Ints) -> None:
        """Zeroes records in place. A note of their deletion could be damaged, and so undone."""
        start, stop = (
            int(edge) * RECORD.itemsize for edge in (positions.min(), positions.max() + 1)
        )
        with self._opened(segment.file(INDEX), os.O_RDWR) as fd:
            present = _read_all(fd, stop - start, start)
            data = np.frombuffer(bytearray(present.ljust(stop - start)), np.uint8)
            data.reshape(-1, RECORD.itemsize)[positions - positions.min()] = 0
            _write_all(fd, data[: len(present)], start)
            _sync_file(fd)

    def remove(self, segment: SegmentId) -> None:
        for kind in (INDEX, DATA):
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(segment.file(kind), dir_fd=self._fd)

    def sync(self, segment: SegmentId) -> None:
        for kind in (DATA, INDEX):
            with self._opened(segment.file(kind), os.O_RDONLY) as fd:
                _sync_file(fd)

    def sync_names(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        _folders.discard(self)
        fd, self._fd = self._fd, -1  # a thread that was stuck then fails, and touches nothing
        if fd >= 0:
            os.close(fd)

    @contextmanager
    def _opened(self, name: str, flags: int) -> Iterator[int]:
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK  # in case a link or a pipe took a file's place
        try:
            fd = os.open(name, flags, 0o600, dir_fd=self._fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which means that the file system has no direct I/O
                raise
            fd = os.open(name, flags & ~_DIRECT, 0o600, dir_fd=self._fd)
        try:
            yield fd
        finally:
            os.close(fd)


def _sync_file(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        raise WritebackError(error.errno, error.strerror) from error


def _read_all(fd: int, nbytes: int, offset: int) -> bytes:
    """Read `nbytes`, or up to the end of the file. A read that meets an error first falls short."""
    data = b""
    while len(data) < nbytes:
        chunk = os.pread(fd, nbytes - len(data), offset + len(data))
        if not chunk:
            break
        data += chunk
    return data


def _write_all(fd: int, data: Bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:].data, offset + done)

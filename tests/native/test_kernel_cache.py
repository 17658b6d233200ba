"""A kernel cache that is damaged or cannot be written costs only a compilation."""

import errno
import os

import numba
import pytest

from kvferry.native import kernel_cache
from kvferry.native.jit import INT, kernel, thread_main


def add_one(number):
    return number + 1


COMPILERS = {
    "kernel": lambda: kernel(INT)(add_one),
    "thread_main": lambda: thread_main(add_one).ctypes,
}


def flip_bit(data):
    middle = len(data) // 4  # in a data file, this is machine code
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGES = {"empty": lambda _: b"", "zeros": lambda data: bytes(len(data)), "bit": flip_bit}


@pytest.fixture(autouse=True)
def saved_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "newly_cached", [])
    return kernel_cache.newly_cached


@pytest.mark.parametrize(
    ("compiler", "pattern", "damage"),
    [
        ("kernel", "*.nbi", "empty"),
        ("kernel", "*.nbc", "bit"),
        ("thread_main", "*.nbi", "zeros"),
        ("thread_main", "*.nbc", "empty"),
    ],
)
def test_damaged_file_is_rewritten(tmp_path, saved_kernels, compiler, pattern, damage):
    COMPILERS[compiler]()
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    for _ in range(2):
        assert COMPILERS[compiler]()(41) == 42
        assert saved_kernels == ["add_one"] * 2


@pytest.mark.parametrize("compiler", COMPILERS)
def test_full_cache_directory_is_reported(monkeypatch, caplog, saved_kernels, compiler):
    def fail_replace(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    kernel_cache._log_compilation.cache_clear()
    monkeypatch.setattr(os, "replace", fail_replace)
    assert COMPILERS[compiler]()(41) == 42
    assert saved_kernels == []
    assert "No space left on device" in caplog.text

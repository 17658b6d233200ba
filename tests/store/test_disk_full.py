"""The disk tier on a file system that has less space than --disk-size."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry import errors
from kvferry.settings import KIB, MIB
from kvferry.store import retry
from tests.support.disk import names, put, running, tier, values
from tests.support.syscalls import SyscallInjector, make_os_error

ENTRY_BYTES = 100 * KIB


def check_eviction_on_small_file_system(mount_point):
    """Runs in a mount namespace, in which `mount_point` is a tmpfs of 16 MiB."""
    retry.RETRY_DELAYS_S = (0,)
    other_file = mount_point / "other"

    def put_and_count(store, prefix):
        for key in names(200, prefix):
            put(store, ["shared prefix", key], ENTRY_BYTES)
            store.flush()
        return tier(store)["entries"] * ENTRY_BYTES

    with running(mount_point / "disk", disk_size="100GiB") as store:
        with other_file.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, 8 * MIB)
        assert 6 * MIB < put_and_count(store, "shrunk") < 8 * MIB
        other_file.unlink()
        assert 14 * MIB < put_and_count(store, "grown") < 16 * MIB
    with running(mount_point / "disk", disk_size="100GiB") as store:
        assert put_and_count(store, "restarted") > 14 * MIB
    with running(mount_point / "disk", disk_size="100GiB") as store:
        keys = ["shared prefix", *names(200, "restarted")[-100:]]
        assert store.get(keys) == values(keys, ENTRY_BYTES)


@pytest.mark.slow
def test_small_file_system_evicts_and_follows_free_space(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", str(tmp_path)]
    if subprocess.run([*unshare, *mount], check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = f'{" ".join(mount)} && exec "$@"'
    check = [sys.executable, "-m", "tests.store.test_disk_full", str(tmp_path)]
    subprocess.run([*unshare, "sh", "-c", script, "sh", *check], check=True)


@pytest.fixture
def injector(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_S", ())
    return SyscallInjector(monkeypatch)


@pytest.fixture
def filled_store(disk, injector):
    with running(disk, disk_size="8MiB") as store:
        put(store, names(30), ENTRY_BYTES)
        store.flush()
        yield store


def is_write(call_site):
    return call_site[0] == "pwrite"


def test_enospc_with_free_space_evicts_nothing(filled_store, injector):
    injector.fail(make_os_error(errno.ENOSPC), is_write)
    put(filled_store, ["new"], ENTRY_BYTES)
    with pytest.raises(errors.DiskError, match="No space left"):
        filled_store.flush()
    assert tier(filled_store)["entries"] == 30


def test_exceeded_quota_evicts_and_writes(filled_store, injector):
    injector.fail(make_os_error(errno.EDQUOT), is_write, times=1)
    put(filled_store, ["new"], ENTRY_BYTES)
    filled_store.flush()
    assert 0 < tier(filled_store)["evictions"] <= 6


def test_eviction_that_frees_no_space_is_not_repeated(filled_store, injector):
    injector.fail(make_os_error(errno.EDQUOT), is_write)
    for key in names(30, "new"):
        put(filled_store, [key], ENTRY_BYTES)
        with pytest.raises(errors.DiskError, match="quota exceeded"):
            filled_store.flush()
    assert tier(filled_store)["entries"] >= 24


if __name__ == "__main__":
    check_eviction_on_small_file_system(Path(sys.argv[1]))

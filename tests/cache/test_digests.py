import os
import subprocess
import sys

import pytest
from blake3 import blake3

from kvferry.cache import digests
from kvferry.cache.digests import files_digest
from tests.support.waiting import eventually

FIRST_START = """
import pathlib, sys
from kvferry.cache import digests
digests._SETTLED_NS = 0
print(digests.files_digest([pathlib.Path(sys.argv[1])]).hex())
"""


@pytest.fixture(autouse=True)
def notes(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)  # or each test would wait for its file to age
    return folder / "cache/kvferry/digests"


@pytest.fixture
def weights(folder):
    (folder / "weights").write_bytes(b"first")
    return folder / "weights"


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], digests._read_digest
    monkeypatch.setattr(digests, "_read_digest", lambda *args: seen.append(args) or read(*args))
    return seen


def digest_after_restart(path):
    digests._load_settled_digest.cache_clear()
    return files_digest([path])


def test_names_and_content_count_but_folders_and_order_do_not(tmp_path_factory):
    def digest(**texts):
        parent = tmp_path_factory.mktemp("model")
        for name, text in texts.items():
            (parent / name).write_text(text)
        return files_digest(parent / name for name in texts)

    assert digest(a="1", b="2") == digest(b="2", a="1")
    others = digest(a="2", b="1"), digest(a="1", c="2"), digest(a="1")
    assert len({digest(a="1", b="2"), *others}) == 4


def test_a_file_that_another_process_has_read_is_not_read_again(weights, reads):
    printed = subprocess.check_output([sys.executable, "-c", FIRST_START, weights], text=True)
    assert files_digest([weights]).hex() == printed.strip()
    assert not reads


def test_a_change_is_noticed_though_size_and_modification_time_are_kept(weights):
    before, digest = weights.stat(), files_digest([weights])

    def rewritten_in_a_later_tick():
        weights.write_bytes(b"other")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        return weights.stat().st_ctime_ns != before.st_ctime_ns

    eventually(rewritten_in_a_later_tick)
    assert digest != files_digest([weights]) == digest_after_restart(weights)


def test_a_file_that_was_just_written_is_not_remembered(weights, reads, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 3600 * 10**9)
    assert files_digest([weights]) == files_digest([weights])
    assert len(reads) == 2


def test_a_file_that_changes_while_it_is_read_has_no_digest(weights, monkeypatch):
    read = digests._read_digest
    monkeypatch.setattr(digests, "_read_digest", lambda *x: (weights.write_text("?"), read(*x))[1])
    with pytest.raises(OSError, match="changed while"):
        files_digest([weights])


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:40], lambda text: text + b"x", lambda text: bytes(32) + text[32:]],
)
def test_a_damaged_note_is_ignored_and_mended(weights, notes, reads, damage):
    digest = files_digest([weights])
    (note,) = notes.iterdir()
    note.write_bytes(damage(note.read_bytes()))
    assert digest_after_restart(weights) == digest_after_restart(weights) == digest
    assert len(reads) == 2


def test_an_unwritable_cache_folder_costs_only_a_read(weights, reads, monkeypatch):
    digest = files_digest([weights])
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))  # permissions would not stop root
    assert digest_after_restart(weights) == digest
    assert len(reads) == 2


def test_a_chmod_during_the_read_keeps_the_digest(weights, monkeypatch):
    read_digest, ctime_ns = digests._read_digest, weights.stat().st_ctime_ns

    def change_mode_and_read(*args):
        while weights.stat().st_ctime_ns == ctime_ns:
            weights.chmod(0o600)
        return read_digest(*args)

    monkeypatch.setattr(digests, "_read_digest", change_mode_and_read)
    assert digests.get_file_digest(weights).digest == blake3(b"first").digest()

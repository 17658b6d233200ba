import json
import os
import shutil
import time

import pytest

from kvferry.cache import checkpoints
from kvferry.cache.checkpoints import UnidentifiedError, require_unchanged, weight_files
from kvferry.cache.digests import files_digest
from kvferry.native.statx import get_birth_time_ns


@pytest.fixture
def weights(folder, monkeypatch):
    """A weight file behind the symbolic link `current`, beside a sibling directory `v2`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    for version in "v1", "v2":
        (folder / version).mkdir()
        (folder / version / "model.safetensors").write_text(version)
    (folder / "current").symlink_to("v1")
    return folder / "current/model.safetensors"


def mark_engine_start(directory):
    """Return the current time, once the coarse clock of file timestamps has passed it."""
    started_ns = time.time_ns()
    probe = directory / "probe"
    probe.touch()
    while probe.stat().st_ctime_ns <= started_ns:
        probe.touch()
    return started_ns


def overwrite(weights, replacement):
    shutil.copy(replacement, weights)


def rename_over(weights, replacement):
    replacement.replace(weights)


def replace_like_rsync(weights, replacement):
    temporary_path = weights.with_suffix(".tmp")
    shutil.copy2(replacement, temporary_path)
    temporary_path.replace(weights)
    shutil.copystat(replacement.parent, weights.parent)


def switch_symlink(weights, replacement):
    weights.parent.unlink()
    weights.parent.symlink_to(replacement.parent)


@pytest.mark.parametrize("has_birth_times", [True, False])
@pytest.mark.parametrize("replace", [overwrite, rename_over, replace_like_rsync, switch_symlink])
def test_a_file_replaced_after_the_start_is_rejected(
    weights, folder, monkeypatch, replace, has_birth_times
):
    if not has_birth_times:
        monkeypatch.setattr(checkpoints, "get_birth_time_ns", lambda path: None)
    started_ns = mark_engine_start(folder)
    replace(weights, folder / "v2/model.safetensors")
    with pytest.raises(UnidentifiedError, match=r"model\.safetensors changed while"):
        require_unchanged([weights], started_ns)
    require_unchanged([weights], mark_engine_start(folder))


def test_a_backdated_overwrite_is_rejected_on_every_rank(weights, folder):
    files_digest([weights])
    started_ns = mark_engine_start(folder)
    shutil.copy2(folder / "v2/model.safetensors", weights)
    for _ in range(2):
        files_digest([weights])
        with pytest.raises(UnidentifiedError, match="changed while"):
            require_unchanged([weights], started_ns)

    restarted_ns = mark_engine_start(folder)
    weights.chmod(0o600)
    require_unchanged([weights], restarted_ns)


@pytest.mark.parametrize("is_first_start", [True, False])
def test_a_change_of_mode_or_owner_is_accepted(weights, folder, is_first_start):
    if not is_first_start:
        files_digest([weights])
    started_ns = mark_engine_start(folder)
    weights.chmod(0o600)
    os.chown(weights, os.getuid(), os.getgid())
    if get_birth_time_ns(weights):
        weights.parent.chmod(0o700)
    require_unchanged([weights], started_ns)


def test_indexed_shards_in_a_subdirectory_are_the_weights(folder):
    shard = folder / "tensors/shard.safetensors"
    shard.parent.mkdir()
    shard.touch()
    (folder / "training_args.bin").touch()
    index = {"weight_map": {"lm_head.weight": "tensors/shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weight_files(folder, "auto") == [shard]

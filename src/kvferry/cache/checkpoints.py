"""Which files hold the weights that an engine loaded, and their digest."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from kvferry.cache.digests import get_file_digest
from kvferry.native.statx import get_birth_time_ns

FILE_FORMATS = {
    *("auto", "hf", "mistral", "pt", "npcache"),
    *("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
}


class UnidentifiedError(Exception):
    """Its text completes "Nothing is cached, because"."""


def model_folder(model: str, revision: str | None, download_dir: str | None) -> Path:
    """`model` itself, or where the hub's client has put it. Raises OSError or ValueError."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            model,
            revision=revision,
            cache_dir=download_dir,
            local_files_only=True,
            ignore_patterns="*",
        )
    )


def weight_files(folder: Path, load_format: str) -> list[Path]:
    """Those that vLLM's loader picks, so that other files in the folder do not matter."""
    patterns = ["consolidated*.safetensors"] if load_format in ("auto", "mistral") else []
    patterns += [] if load_format in ("pt", "npcache") else ["*.safetensors"]
    patterns += ["*.pt" if load_format == "pt" else "*.bin", "*.pt"]
    for pattern in patterns:
        files = list(folder.glob(pattern))
        if pattern == "*.safetensors" and load_format != "runai_streamer":
            indexed_files = _read_safetensors_index(folder)
            if any(path.exists() for path in indexed_files):  # possibly in a subdirectory
                files = indexed_files
        if files:
            return files
    raise FileNotFoundError(f"there are no weights in {os.fspath(folder)}")


def require_unchanged(files: Iterable[Path], started_ns: int | None) -> None:
    """Raise UnidentifiedError if one of `files` was written or replaced after `started_ns`.

    Such a file may differ from the one that the engine loaded. A change of mode or owner passes.
    """
    if not started_ns:
        return
    for path in files:
        if _has_new_symlink(path, started_ns) or _has_new_content(path.resolve(), started_ns):
            raise UnidentifiedError(f"{path} changed while the engine started")


def _read_safetensors_index(directory: Path) -> list[Path]:
    index_path = directory / "model.safetensors.index.json"
    if not index_path.exists():
        return []
    weight_map = json.loads(index_path.read_bytes()).get("weight_map", {})
    return [directory / name for name in set(weight_map.values())]


def _has_new_symlink(path: Path, since_ns: int) -> bool:
    """Return whether `path` goes through a symbolic link that was created after `since_ns`."""
    symlinks = filter(Path.is_symlink, (path, *path.parents))
    return any(symlink.lstat().st_mtime_ns > since_ns for symlink in symlinks)


def _has_new_content(path: Path, since_ns: int) -> bool:
    """Return whether the content at `path` may have changed after `since_ns`.

    Every write, rename and chmod updates the ctime, so a later ctime needs further evidence.
    """
    status = path.stat()
    if status.st_ctime_ns <= since_ns:
        return False
    if status.st_mtime_ns > since_ns:
        return True
    directory_status = path.parent.stat()
    if directory_status.st_mtime_ns > since_ns:  # an older file may have been renamed to `path`
        return True
    # `rsync -a` creates a new inode and then backdates both mtimes. Without birth times, the
    # directory's ctime is an upper bound for the creation of its entries.
    if (get_birth_time_ns(path) or directory_status.st_ctime_ns) > since_ns:
        return True
    # `cp -p` overwrites the inode and backdates its mtime, which only an earlier digest reveals.
    return get_file_digest(path).rewritten_ns > since_ns

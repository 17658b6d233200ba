"""Loading a folder of LMCache's into a running store, for the fronts to serve."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvferry.errors import EntryTooLargeError, SettingsError
from kvferry.fronts.lmcache.folder import ChunkFile, SkippedError, inspect
from kvferry.settings import FRONTS_NAMESPACE, Settings
from kvferry.store import admin
from kvferry.store.client import Store
from kvferry.store.messages import MAX_KEYS

_NO_ROOM = "the store has no room for it. Raise --memory or --quota, or add --disk"


@dataclass
class Report:
    imported_files: int = 0
    imported_bytes: int = 0
    present_files: int = 0  # left out, because the store has a value under their key
    resp_only_files: int = 0  # lm:// cannot carry them: they have no record, or several groups
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by file name

    @contextmanager
    def noting_skip(self, path: Path) -> Iterator[None]:
        try:
            yield
        except SkippedError as error:
            self.skipped[path.name] = str(error)


def import_folder(
    folder: Path,
    settings: Settings,
    *,
    raw: bool = False,
    track: Callable[[list[ChunkFile]], Iterable[ChunkFile]] = iter,
) -> Report:
    """If the store cannot hold everything, it gets the files that were written last."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise SettingsError(
            f"Cannot read {folder}: {error.strerror}. Give the folder of LMCache's fs backend."
        ) from None
    report, files, room = Report(), [], _capacity(admin.status(settings))
    for path in paths:
        with report.noting_skip(path), _reading():
            files.append(inspect(path, raw=raw))
    chosen = []
    for file in sorted(files, key=lambda file: file.modified_ns, reverse=True):
        if file.size <= room:
            room -= file.size
            chosen.append(file)
        else:
            report.skipped[file.path.name] = _NO_ROOM
    address = admin.store_address(settings)
    with Store(address, replace(settings, namespace=FRONTS_NAMESPACE)) as store:
        put = []
        for file in track(chosen[::-1]):
            with report.noting_skip(file.path):
                if _is_present(store, file):
                    report.present_files += 1
                else:
                    _put(store, file)
                    put.append(file)
        store.flush()
        _count(store, put, report)
    return report


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SkippedError(f"it cannot be read: {error.strerror}") from None


def _capacity(status: dict[str, Any]) -> float:
    """Every entry goes to each tier, so the largest one decides."""
    budgets = {name: tier["budget_bytes"] for name, tier in status["tiers"].items()}
    quota = status["quotas"].get(FRONTS_NAMESPACE)
    share = min(1, quota["budget_bytes"] / budgets["memory"]) if quota else 1
    return float(share * max(budgets.values()))


def _is_present(store: Store, file: ChunkFile) -> bool:
    """Behind a client's newer value, an imported one would come to light at its eviction."""
    own = file.entry_keys()
    flags = store.contains([*own, *file.rival_keys()])
    return all(flags[: len(own)]) or any(flags[len(own) :])


def _put(store: Store, file: ChunkFile) -> None:
    """A file to a call: the keys of one call would be evicted as a chain."""
    with _reading():
        entries = file.read_entries()
    try:
        store.put(file.entry_keys(), entries)
    except EntryTooLargeError:
        raise SkippedError("it is larger than the store's memory or quota") from None


def _count(store: Store, files: list[ChunkFile], report: Report) -> None:
    """Only what the store still holds counts, since later files may have evicted earlier ones."""
    for start in range(0, len(files), step := MAX_KEYS // 2):
        batch = files[start : start + step]
        flags = iter(store.contains([key for file in batch for key in file.entry_keys()]))
        for file in batch:
            if False in [next(flags) for _ in file.entry_keys()]:
                report.skipped[file.path.name] = _NO_ROOM
            else:
                report.imported_files += 1
                report.imported_bytes += file.size
                report.resp_only_files += not file.suits_every_client

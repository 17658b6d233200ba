"""`kvferry import-lmcache`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvferry.cli.output import JsonFlag, print_json
from kvferry.cli.store_commands import StoreArgument
from kvferry.settings import format_size, load_settings

_NAMES_SHOWN = 5  # for each reason


def import_lmcache(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder that LMCache's fs backend wrote.")
    ],
    address: StoreArgument = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="LMCache wrote it with save_chunk_meta off.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Load LMCache's files into a store, for its --lm and --resp clients."""
    from kvferry.fronts.lmcache.importing import import_folder

    report = import_folder(folder, load_settings({"store": address}), raw=raw, track=_track)
    if as_json:
        skipped = [{"file": name, "reason": reason} for name, reason in report.skipped.items()]
        print_json(vars(report) | {"skipped": skipped})
    else:
        print(f"Imported {_files(report.imported_files)}, {format_size(report.imported_bytes)}.")
        if report.resp_only_files:
            print(f"Only --resp can serve {_files(report.resp_only_files)} of those.")
        if report.present_files:
            print(f"Left out {_files(report.present_files)}, whose keys the store has already.")
        _print_skipped(report.skipped)
    if not (report.imported_files or report.present_files):
        raise typer.Exit(1)


def _track(files: list[Any]) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"Importing {_files(len(files))} ...", highlight=False)
    return track(files, "Importing", console=console, disable=not console.is_terminal)


def _print_skipped(skipped: dict[str, str]) -> None:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        print(f"Skipped {_files(len(names))}: {reason}.")
        for name in names[:_NAMES_SHOWN]:
            print(f"  {name!r}")
        if len(names) > _NAMES_SHOWN:
            print(f"  and {len(names) - _NAMES_SHOWN:,} more, which --json lists")


def _files(count: int) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}"

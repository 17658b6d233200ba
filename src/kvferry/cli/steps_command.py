"""`kvferry steps`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli.output import JsonFlag, print_json
from kvferry.errors import KVFerryError


def steps(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that KVFERRY_STEP_STATS_DIR named.")
    ],
    frame_ms: Annotated[float, typer.Option(metavar="MS", help="The budget of one step.")] = 80.0,
    as_json: JsonFlag = False,
) -> None:
    """Show where the time of an engine's steps went."""
    from kvferry.telemetry.step_report import format_table, merge_dir, printable

    merged = merge_dir(folder, frame_ms)
    for each in merged["skipped"]:
        print(f"Skipped {printable(each['file'])}: {printable(each['reason'])}", file=sys.stderr)
    if not merged["files"]:
        raise KVFerryError(
            f"There are no step statistics in {printable(str(folder))}. Start the engine with "
            "KVFERRY_STEP_STATS_DIR set to that folder, and send it a request."
        )
    if as_json:
        print_json(merged)
    else:
        encoding = sys.stdout.encoding
        print(format_table(merged).encode(encoding, "backslashreplace").decode(encoding))

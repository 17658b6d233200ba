"""Merging the step statistics of many processes, and showing where the time went."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvferry.errors import SettingsError
from kvferry.settings import MIB
from kvferry.telemetry.step_counters import StepFile, Summary, merge
from kvferry.telemetry.steps import UNFINISHED_SUFFIX, VARIABLE

FRAME_MS = 80.0  # one frame of a 12.5 Hz speech codec
MAX_FILE_BYTES = 64 * MIB
_TIMES = {"Mean": "mean_ms", "p50": "p50_ms", "p95": "p95_ms", "Max": "max_ms"}


def merge_dir(folder: str | os.PathLike[str], frame_ms: float = FRAME_MS) -> dict[str, Any]:
    """`roles[ROLE][NAME]`, the `attribution` rows, and each file that was `skipped` and why."""
    if not 1e-6 <= frame_ms < math.inf:
        raise SettingsError(f"A frame cannot last {frame_ms} ms. Give a duration such as 80.")
    try:
        paths = sorted(Path(folder).iterdir())
    except OSError as error:
        raise SettingsError(
            f"Cannot list {os.fspath(folder)!r}: {error.strerror}. "
            f"Give the folder that {VARIABLE} named."
        ) from None
    parts: dict[str, dict[str, list[Summary]]] = defaultdict(lambda: defaultdict(list))
    files, skipped = 0, []
    for path in (path for path in paths if path.suffix != UNFINISHED_SUFFIX):
        try:
            found = _read(path)
        except (OSError, ValueError, RecursionError) as error:
            skipped.append({"file": path.name, "reason": str(error)})
            continue
        files += 1
        for name, summary in found.counters.items():
            parts[found.role][name].append(summary)
    roles = {
        role: {name: msgspec.to_builtins(merge(each)) for name, each in sorted(counters.items())}
        for role, counters in sorted(parts.items())
    }
    rows = [
        {"role": role, "counter": name, **figures, "share_of_frame": figures["mean_ms"] / frame_ms}
        for role, counters in roles.items()
        for name, figures in counters.items()
    ]
    rows.sort(key=lambda row: -row["share_of_frame"])
    return {
        "frame_ms": frame_ms,
        "files": files,
        "roles": roles,
        "attribution": rows,
        "skipped": skipped,
    }


def format_table(merged: Mapping[str, Any]) -> str:
    """The attribution of what `merge_dir` returned, as plain text."""
    share = f"Share of {merged['frame_ms']:g} ms frame"
    table = [["Role", "Counter", "Count", *(f"{time} ms" for time in _TIMES), share]]
    table += [
        [
            *(printable(row["role"]), printable(row["counter"]), f"{row['count']:,}"),
            *(f"{row[field]:,.3f}" for field in _TIMES.values()),
            f"{row['share_of_frame']:.1%}",
        ]
        for row in merged["attribution"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in table
    )


def printable(text: str, most: int = 200) -> str:
    """Text from a file, made safe for one line of a terminal."""
    return text[:most] if text.isprintable() else repr(text[:most])


def _read(path: Path) -> StepFile:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("it is not a plain file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("it is over 64 MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = msgspec.json.decode(text, type=StepFile, strict=False)  # a count may be 5.0
    except ValueError as error:
        raise ValueError(f"it is not a whole file of step statistics in UTF-8: {error}") from None
    for name, summary in found.counters.items():
        pairs = summary.histogram
        if pairs is not None and sum(count for _, count in pairs) != summary.count:
            raise ValueError(f"the histogram of {name!r} does not add up to its count")
    return found

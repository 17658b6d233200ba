"""`kvferry bench`."""

from typing import Annotated, Any

import msgspec
import typer

from kvferry.cli.output import JsonFlag, print_json, print_table, step
from kvferry.errors import LinkError, SettingsError
from kvferry.settings import MIB, format_size, parse_size


def bench(
    cases: Annotated[
        list[str] | None,
        typer.Argument(help="A link, no-cma, tls, store or store-tcp. Default: all."),
    ] = None,
    total: Annotated[str, typer.Option(metavar="SIZE", help="Bytes in each run.")] = "256MiB",
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="Of a block or an entry; may repeat. Default: three."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed runs.")] = 7,
    as_json: JsonFlag = False,
) -> None:
    """Time each link and the store between two processes on this host, checking the bytes."""
    from kvferry.bench.cases import CASES, default_sizes, run_case
    from kvferry.bench.worker import WorkerError
    from kvferry.memory.headroom import require_headroom

    total_bytes, sizes = parse_size(total), [parse_size(text) for text in size or []]
    if unknown := sorted(set(cases or []) - set(CASES)):
        raise SettingsError(f"Unknown case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    if not 0 < min(sizes, default=1) <= max(sizes, default=8 * MIB) <= total_bytes:
        raise SettingsError("Each --size must be from 1 byte to --total. The default reaches 8MiB.")
    require_headroom(8 * total_bytes, "The benchmark's memory", "Lower --total.")
    rows: list[dict[str, Any]] = []
    for name in cases or CASES:
        with step(f"Timing {name}"):
            try:
                case = CASES[name]
                results = run_case(case, sizes or default_sizes(case), total_bytes, repeats)
                rows += [{"case": name} | msgspec.structs.asdict(result) for result in results]
            except WorkerError as error:
                if error.kind != LinkError.__name__:
                    raise
                if cases:
                    raise LinkError(
                        f"{name} is unavailable: {error.reason_against(name)}"
                    ) from None
                rows.append({"case": name, "unavailable": error.reason_against(name)})
    if as_json:
        print_json(rows)
        return
    timed = [row for row in rows if "seconds" in row]
    print_table(("Case", "Work", "Size", "Median ms", "GB/s"), map(_cells, timed))
    for row in rows:
        if "unavailable" in row:
            print(f"{row['case']} is unavailable here. {row['unavailable']}")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    is_lookup = row["gb_per_s"] is None
    size = f"{row['size']} keys" if is_lookup else format_size(row["size"])
    rate = "" if is_lookup else f"{row['gb_per_s']:.2f}"
    return row["case"], row["work"], size, f"{row['seconds'] * 1e3:.3f}", rate

"""`kvferry simulate`."""

import enum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kvferry.cli.output import JsonFlag, print_json, print_table, step
from kvferry.errors import SettingsError
from kvferry.settings import format_size, parse_size

if TYPE_CHECKING:
    from kvferry.simulation.report import Rates


_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


class Policy(enum.StrEnum):
    LEARNED, LRU = "learned", "lru"


def simulate(
    trace: Annotated[Path, typer.Argument(help="JSON lines, each with input_length and hash_ids.")],
    capacity_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="May repeat. Default: doublings up to all tokens."),
    ] = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="Such as 512GiB, with --model or --token-bytes. May repeat."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count bytes for this model's KV cache.")
    ] = None,
    token_bytes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A token's bytes, in place of --model.")
    ] = None,
    policy: Annotated[Policy, typer.Option(case_sensitive=False)] = Policy.LEARNED,
    block_tokens: Annotated[int, typer.Option(min=1, help="The tokens of each hash id.")] = 512,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the hit rate that each size of store would reach on a trace of requests."""
    if plot and not find_spec("matplotlib"):
        raise SettingsError('A plot needs matplotlib. In the clone, run: pip install ".[plots]"')
    if plot and not (plot.suffix.lower() in _PLOT_SUFFIXES and plot.parent.is_dir()):
        raise SettingsError(
            f"Cannot write {plot}. Name a .png, .svg or .pdf in a folder that exists."
        )
    if model and token_bytes:
        raise SettingsError("Give --model or --token-bytes, not both.")
    if capacity and not (model or token_bytes):
        raise SettingsError("A --capacity in bytes needs --model or --token-bytes.")
    sizes = [parse_size(size) for size in capacity or ()]
    if model:
        from kvferry.demo.models import load_config
        from kvferry.simulation.kv_size import compute_token_bytes

        token_bytes = compute_token_bytes(load_config(model), model)
    with step(f"Reading {trace}"):
        from kvferry.simulation import report
        from kvferry.simulation.trace import read_trace

        requests = read_trace(trace, block_tokens)
    capacities = {*(capacity_tokens or ()), *(size // (token_bytes or 1) for size in sizes)}
    rows, learns = [], policy is Policy.LEARNED
    for tokens in sorted(capacities) or report.default_capacities(requests, block_tokens):
        with step(f"Simulating {tokens:,} tokens"):
            rows.append(report.rates_at(requests, tokens, block_tokens, token_bytes, learns=learns))
    if as_json:
        listed = msgspec.to_builtins(rows)
        facts = {"policy": policy.value, "requests": len(requests.prompts), "capacities": listed}
        print_json(facts | (listed[0] if len(rows) == 1 else {}))
    else:
        _print(rows, learns)
    if plot:
        report.plot(rows, plot, learns=learns)


def _print(rows: "list[Rates]", learns: bool) -> None:
    table = [
        {"Capacity, tokens": f"{row.capacity_tokens:,}"}
        | ({} if row.capacity_bytes is None else {"Memory": format_size(row.capacity_bytes)})
        | ({"Token hit rate": f"{row.token_hit_rate:.2%}"} if learns else {})
        | {
            "With LRU": f"{row.lru_token_hit_rate:.2%}",
            "Optimum": f"{row.optimal_token_hit_rate:.2%}",
        }
        for row in rows
    ]
    print_table(list(table[0]), (list(row.values()) for row in table))

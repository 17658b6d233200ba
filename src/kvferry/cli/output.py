"""Printing. Results go to standard output, and progress and errors to standard error."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from kvferry.settings import format_size

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def nodes_line(cluster: Mapping[str, Any]) -> str:
    nodes, replicas = cluster["nodes"], cluster["replicas"]
    up = sum(not node["fault"] for node in nodes)
    return f"{up:,} of {len(nodes):,} nodes up, {replicas} replica{'s' * (replicas > 1)}"


def node_state(node: Mapping[str, Any]) -> str:
    if node["fault"]:
        return f"down. {node['fault']}"
    return ", ".join(
        f"{name} {format_size(tier['used_bytes'])} of {format_size(tier['budget_bytes'])}"
        for name, tier in node["tiers"].items()
        if name != "bucket"
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    first, *others = headings
    columns = [Column(first), *(Column(heading, justify="right") for heading in others)]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120).print(table)


@contextmanager
def step(text: str) -> Iterator[None]:
    """Shows a spinner on a terminal, and a plain line in a log."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        print(f"{text} ...", file=sys.stderr, flush=True)
        yield
        return
    with console.status(Text(text), refresh_per_second=4):
        yield
    console.print(text, style="dim")


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"

"""Hit rates by capacity, as figures and as a plot."""

from pathlib import Path

import msgspec

from kvferry.errors import KVFerryError
from kvferry.settings import GIB
from kvferry.simulation.policies import optimal_hits, store_hits
from kvferry.simulation.trace import Trace

_DEFAULT_CAPACITIES = 8


class Rates(msgspec.Struct):
    capacity_tokens: int
    capacity_bytes: int | None
    token_hit_rate: float  # under the chosen policy
    lru_token_hit_rate: float
    optimal_token_hit_rate: float


def default_capacities(trace: Trace, block_tokens: int) -> list[int]:
    """Doublings up to a store that never evicts."""
    blocks = {max(1, trace.distinct_blocks >> halvings) for halvings in range(_DEFAULT_CAPACITIES)}
    return [count * block_tokens for count in sorted(blocks)]


def rates_at(
    trace: Trace, capacity_tokens: int, block_tokens: int, token_bytes: int | None, *, learns: bool
) -> Rates:
    blocks = min(capacity_tokens // block_tokens, trace.distinct_blocks)
    lru = store_hits(trace.prompts, blocks, learns=False)
    chosen = store_hits(trace.prompts, blocks, learns=True) if learns else lru
    hits = chosen, lru, optimal_hits(trace.prompts, blocks)
    rates = (count * block_tokens / trace.input_tokens for count in hits)
    return Rates(capacity_tokens, token_bytes and capacity_tokens * token_bytes, *rates)


def plot(rows: list[Rates], path: Path, *, learns: bool) -> None:
    from matplotlib.figure import Figure

    in_bytes = rows[0].capacity_bytes is not None
    sizes = [(row.capacity_bytes or 0) / GIB if in_bytes else row.capacity_tokens for row in rows]
    lines = {"Optimum": "optimal_", **({"kvferry": ""} if learns else {}), "LRU": "lru_"}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, prefix in lines.items():
        rates = [100 * getattr(row, f"{prefix}token_hit_rate") for row in rows]
        axes.plot(sizes, rates, marker="o", label=label)
    unit = "GiB" if in_bytes else "tokens"
    axes.set(xscale="log", xlabel=f"Capacity, {unit}", ylabel="Token hit rate, %", ylim=(0, None))
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise KVFerryError(f"Cannot write the plot: {error}. Name a .png, .svg or .pdf.") from None

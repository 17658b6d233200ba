"""Draws the plots of docs/performance.md, each from the table just above it.

A row is a group of bars and a column a contestant. The image's text is the title and the unit.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
_PLOTTED = re.compile(r"((?:^\|.*\n)+)\n!\[(.*), ([^,]*)\]\((plots/.*\.svg)\)", re.MULTILINE)
_OURS, _PEERS, _LIMIT = ("#1f6fb2", "#6fb1e0"), ("#e08a1e", "#b5483a", "#7d5ba6"), "#b8b8b8"


class Plot(NamedTuple):
    table: str
    title: str
    unit: str
    path: str


def plots():
    return [Plot(*found) for found in _PLOTTED.findall((DOCS / "performance.md").read_text())]


def leading_number(cell):
    found = re.match(r"[\d,.]+", cell)
    return float(found[0].replace(",", "")) if found else np.nan


def draw(plot):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines = plot.table.splitlines()
    (_, *names), _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    figure = Figure((7.5, 1.3 + 0.17 * len(rows) * (len(names) + 1)), layout="constrained")
    axes, ours, peers = figure.subplots(), iter(_OURS), iter(_PEERS)
    for column, name in enumerate(names):
        color = _LIMIT if name == "Limit" else next(ours if "kvferry" in name else peers)
        values = [leading_number(row[1 + column]) for row in rows]
        places = np.arange(len(rows)) * (len(names) + 1) + column
        bars = axes.barh(places, values, 1, color=color, label=name)
        axes.bar_label(bars, fmt="{:,g}", padding=2, fontsize=8)
    middles = np.arange(len(rows)) * (len(names) + 1) + (len(names) - 1) / 2
    axes.set_yticks(middles, [row[0].replace("`", "") for row in rows])
    axes.set(title=plot.title, xlabel=plot.unit)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)
    # The table goes into the file, so that a test can tell when the two have parted.
    metadata = {"Description": plot.table, "Date": None, "Creator": None}
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / plot.path, metadata=metadata)


if __name__ == "__main__":
    for each in plots():
        draw(each)

"""kvferry alone, with odd block sizes, a full store or a spinning Python thread. Prints GB/s."""

import argparse
import statistics

from kvferry.bench.cases import CASES, default_sizes, run_case
from kvferry.settings import MIB, format_size

TOTAL_BYTES = 256 * MIB
LINKS = ("shm", "cma", "tcp")
ODD_SIZES = (1000, 1024, 4095, 4096, 5000, 33_333, 65_536, 1_000_003, 24 * MIB + 1)


def rates(name, sizes, rounds, **options):
    case = CASES[name]._replace(options=CASES[name].options | options)
    runs = [run_case(case, sizes, TOTAL_BYTES, repeats=5) for _ in range(rounds)]
    return [
        (results[0], statistics.median(result.gb_per_s for result in results))
        for results in zip(*runs, strict=True)
        if results[0].gb_per_s
    ]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def block_sizes(rounds):
    print_row("Block, bytes", *(f"{size:,}" for size in ODD_SIZES))
    print_row("---", *["---:"] * len(ODD_SIZES))
    for name in LINKS:
        print_row(name, *(f"{rate:.1f}" for _, rate in rates(name, ODD_SIZES, rounds)))


def spinning(rounds):
    print_row("Work", "Quiet", "Spinning in the caller", "Spinning in the owner")
    print_row("---", "---:", "---:", "---:")
    for name in (*LINKS, "store"):
        sizes = default_sizes(CASES[name])
        sides = (0,) if name == "store" else (0, 1)
        busy = [rates(name, sizes, rounds, spin=side) for side in sides]
        for (result, quiet), *others in zip(rates(name, sizes, rounds), *busy, strict=True):
            kept = [f"{rate:.1f} ({rate / quiet:.0%})" for _, rate in others]
            label = f"{name} {result.work} {format_size(result.size)}"
            print_row(label, f"{quiet:.1f}", *kept, *[""] * (2 - len(kept)))


def evicting(rounds):
    print_row("Work", "With room", "Full and evicting")
    print_row("---", "---:", "---:")
    sizes = default_sizes(CASES["store"])
    pairs = zip(
        rates("store", sizes, rounds), rates("store", sizes, rounds, full=True), strict=True
    )
    for (result, roomy), (_, full) in pairs:
        print_row(f"{result.work} {format_size(result.size)}", f"{roomy:.1f}", f"{full:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["sizes", "evicting", "spinning"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tables = {"sizes": block_sizes, "evicting": evicting, "spinning": spinning}
    tables[arguments.table](arguments.rounds)

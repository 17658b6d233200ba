"""Prints a table. `transfer` needs 17 GiB of memory, and `prompt` 4 GiB."""

import argparse

from benchmarks.scale import flood, growth

parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
parser.add_argument("only", nargs="?", choices=[*growth.TASKS, "flood"])
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if arguments.only != "flood":
    growth.show([arguments.only] if arguments.only else growth.TASKS, arguments.rounds)
if arguments.only in (None, "flood"):
    flood.show(arguments.rounds)

"""Runs clients, hand-offs and saves while processes, disks, system calls and a bucket fail.

The seed fixes every operation and every fault. How they interleave is up to the kernel.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.drill.conductor import conduct
from benchmarks.drill.plan import PLANTS, Options


def positive(text):
    if not 0 < (number := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("give a number above 0 and below a million")
    return number


def read_options():
    parser = argparse.ArgumentParser("python -m benchmarks.drill", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--minutes", type=positive, default=1, help="of faults; a warm-up and checks add to it")
    add("--rate", type=positive, default=64, help="operations a second, besides pulls")
    add("--fault-rate", type=positive, default=24, help="faults a minute, besides cancellations")
    add("--patience", type=positive, default=30, help="seconds without progress that are a hang")
    add("--plant", choices=PLANTS, nargs="+", default=[], help="defects that it must then report")
    for program in "etcd", "weed":
        if not shutil.which(program):
            parser.error(f"{program} is not on the PATH. `scripts/setup programs` installs it.")
    return Options(**vars(parser.parse_args()))


def main():
    options = read_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="drill"))
    if failures := conduct(options, folder):
        print(*(f"FAILED {failure}" for failure in failures), sep="\n", flush=True)
        sys.exit(f"The journal and the logs are in {folder}.")
    shutil.rmtree(folder)
    print("Passed.")


if __name__ == "__main__":
    main()

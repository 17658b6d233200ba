"""What one sample of the step statistics costs: python -m benchmarks.step_sample"""

import os
import statistics
import tempfile
import timeit

from kvferry.telemetry.steps import VARIABLE, StepStats

SAMPLES = 200_000
WAYS = {
    "add": "stats.add('add', random())",
    "timed": "with stats.timed('timed'): pass",
    "wrap": "call()",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for state, value in ("off", ""), ("on", folder):
            os.environ[VARIABLE] = value
            stats = StepStats()
            names = {"stats": stats, "call": stats.wrap("wrap", int)}
            for way, code in WAYS.items():
                runs = timeit.repeat(
                    code, "from random import random", number=SAMPLES, globals=names
                )
                print(f"{way:6}{state:4}{statistics.median(runs) / SAMPLES * 1e6:.2f} µs")
        stats.flush()


if __name__ == "__main__":
    main()

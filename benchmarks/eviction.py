"""The learned policy's hit rate as a multiple of LRU's, on seeded workloads."""

from kvferry.simulation.policies import store_hits
from tests.support.workloads import NAMES, workload

CAPACITIES, REQUESTS, SEED = (300, 1000, 2000, 4000, 8000), 20_000, 2


def main():
    print(f"| Workload | {' | '.join(f'{blocks:,}' for blocks in CAPACITIES)} |")
    print(f"|---|{'---:|' * len(CAPACITIES)}")
    for name in NAMES:
        prompts = workload(name, REQUESTS, SEED)
        gains = (
            store_hits(prompts, blocks, learns=True) / store_hits(prompts, blocks, learns=False)
            for blocks in CAPACITIES
        )
        cells = " | ".join(f"{gain:.3f}" for gain in gains)
        print(f"| {name.replace('_', ' ').capitalize()} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""`python -m bench.soak_interleavings --count 100000`: the interleaving test, for many seeds."""

import sys
import time
from collections import Counter

import click

from tests.reliability.interleaving.chance import interleave
from tests.reliability.interleaving.scene import staged

_REPORT_EVERY = 5000


@click.command()
@click.option("--count", type=click.IntRange(1), default=100_000, show_default=True, help="How many seeds.")
@click.option("--first", type=click.IntRange(0), default=0, help="The first seed.")
@click.option("--trace", is_flag=True, help="Print the requests of each interleaving that fails.")
def main(count: int, first: int, trace: bool) -> None:
    """Runs two writers, two collectors and a reader on one store, in a seeded order and with faults."""
    counts: Counter[str] = Counter()
    failures = 0
    with staged():
        for done, seed in enumerate(range(first, first + count), 1):
            scene, error = interleave(seed)
            counts.update(scene.oracle.counts)
            if error:
                failures += 1
                if trace:
                    print(scene.world.story())
                print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            if done % _REPORT_EVERY == 0 or done == count:
                print(f"{done:,} interleavings, {failures} failed, {time.process_time():.0f} s of CPU", flush=True)
    print(f"\nSeeds {first} to {first + count - 1}:")
    for what, number in sorted(counts.items()):
        print(f"{number:>12,}  {what}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

"""A trainer whose weights make chains, and what it costs to follow it."""

import numpy as np

from casckpt import (
    Run,
)
from tests.helpers.runs import (
    flat,
    noise,
)

SIZE = 100_000
PLAIN = 2 * 2 * SIZE


def weights_at(step):
    """Each step changes a few of the same elements, so a chain that is full starts over from its root."""
    weights = {name: noise(seed, SIZE).astype(np.float16) for seed, name in enumerate("ab")}
    for array in weights.values():
        array.view(np.uint16)[::50] ^= np.random.default_rng(step).integers(0, 4, SIZE // 50, np.uint16)
    return {"model": weights}


def blank():
    return {"model": {name: np.zeros(SIZE, np.float16) for name in "ab"}}


def train(path, steps, make=weights_at, **options):
    """Yields each step once it is stored."""
    with Run(path, threads=1, **options) as run:
        run.resume(make(0))
        for step in steps:
            run.save(step, make(step))
            run.wait()
            yield step


def cost_of(store, step, ref="latest"):
    """What an exact `load_into` reads from the store, as a share of plain."""
    state, before = blank(), store._repo.received
    assert store.load_into(state, ref) == step
    assert flat(state) == flat(weights_at(step))
    return (store._repo.received - before) / PLAIN


def cached(cache):
    return sorted((cache / "chunks").glob("*.chunk"))

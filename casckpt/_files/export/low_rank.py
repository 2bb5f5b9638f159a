"""Checks that adapters that are products of two factors, as LoRA's are, can be averaged factor by factor."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.values import values
from casckpt._format.casting import Array, cast
from casckpt._format.contents import Fetcher

_FIRST_FACTOR = re.compile(r"((?:lora|lora_embedding|hada_w[12]|lokr_w[12])[._])(A|a|down)(?![A-Za-z])")
_SECOND_FACTORS = {"A": "B", "a": "b", "down": "up"}
_BATCH_BYTES = 2 << 20  # Of each step, and all steps' are held at once.
_LARGEST_ERROR = 0.2
"""Two adapters with unrelated factors are off by about 0.7."""


def require_one_start(
    steps: Sequence[tuple[Mapping[str, NamedTensor], Fetcher]], weights: Sequence[float], differing: Sequence[str]
) -> None:
    """Raises if the products of the mean factors are far from the means of the products."""
    pairs = list(_pairs(steps[0][0], differing))
    shares = np.reshape(weights, (-1, 1, 1)) / sum(weights)
    error = size = 0.0
    names = [name for pair in pairs for name in pair]
    matrices = [_matrices([entries[name] for name in names], fetcher) for entries, fetcher in steps]
    for _ in pairs:
        factors = [_oriented(next(of_step), next(of_step)) for of_step in matrices]
        left, right = (np.stack(side) for side in zip(*factors, strict=True))
        # The two differ by the covariance of the factors over the steps.
        size += _squared_norm(shares * left, right)
        error += _squared_norm(shares * (left - (shares * left).sum(axis=0)), right - (shares * right).sum(axis=0))
    if error > _LARGEST_ERROR**2 * size:
        share = min(math.sqrt(error / size), 9.99) if size > 0 else 1.0
        raise UsageError(
            f"cannot average: the low-rank factors, such as {pairs[0][0]!r}, come from different starts or have moved "
            f"far apart, so the product of their means is {share:.0%} off the mean update; average nearer steps "
            "of one run, or merge each adapter into its model first (--merge-lora)"
        )


def _pairs(entries: Mapping[str, NamedTensor], differing: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the pairs of factors that both differ. If one is the same in all steps, the mean is exact."""
    known = set(differing)
    for name in differing:
        other = _FIRST_FACTOR.sub(lambda match: match[1] + _SECOND_FACTORS[match[2]], name)
        if other != name and other in known and min(len(entries[name].shape), len(entries[other].shape)) >= 2:
            first, second = _flat_shape(entries[name]), _flat_shape(entries[other])
            if first[0] == second[1] or first[1] == second[0]:
                yield name, other


def _flat_shape(entry: NamedTensor) -> tuple[int, int]:
    return entry.shape[0], math.prod(entry.shape[1:])


def _matrices(entries: list[NamedTensor], fetcher: Fetcher) -> Iterator[Array]:
    """Yields the entries as matrices. They are fetched in batches, so that small ones share their requests."""
    count = max(1, _BATCH_BYTES // max(1, *(entry.nbytes for entry in entries)))
    for batch in (entries[start : start + count] for start in range(0, len(entries), count)):
        flat = [np.concatenate([cast(array, "float64") for array in arrays]) for arrays in values(batch, fetcher)]
        yield from (array.reshape(_flat_shape(entry)) for entry, array in zip(batch, flat, strict=True))


def _oriented(first: Array, second: Array) -> tuple[Array, Array]:
    """Puts two factors in the order of their product, which differs between libraries. The rank is the lesser size."""
    orders = [(left, right) for left, right in ((second, first), (first, second)) if left.shape[1] == len(right)]
    return min(orders, key=lambda order: len(order[1]))


def _squared_norm(lefts: Array, rights: Array) -> float:
    """Returns the squared norm of the sum of the steps' products, without making a matrix of that size."""
    left, right = np.concatenate(lefts, axis=1), np.concatenate(rights, axis=0)
    with np.errstate(all="ignore"):
        return float(np.sum((left.T @ left) * (right @ right.T)))

"""numpy's arrays, dtypes and generators."""

import functools
from typing import Any

import numpy as np

from casckpt._format.contents import Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._state.adapter import Adapter, Live, Opened
from casckpt._state.frameworks.numpy import arrays


def _open(value: Any) -> Opened | None:
    if isinstance(value, np.dtype) and value.name in ITEM_SIZES:
        return Opened("numpy.dtype", value.name, np.dtype)
    return None


def _live(value: Any) -> Live | None:
    if isinstance(value, np.random.RandomState):
        get = functools.partial(value.get_state, legacy=False)
        return Live("numpy.RandomState", get, value.set_state, get()["bit_generator"])
    bits = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(bits, np.random.BitGenerator):
        put = functools.partial(setattr, bits, "state")
        return Live("numpy.Generator", lambda: bits.state, put, type(bits).__name__)
    return None


_BITS = {
    kind.__name__: kind
    for kind in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


def _generator(state: Any, bits: Tree) -> np.random.Generator:
    generator = np.random.Generator(_BITS[str(bits)]())
    generator.bit_generator.state = state
    return generator


def _random_state(state: Any, bits: Tree) -> np.random.RandomState:
    generator = np.random.RandomState(_BITS[str(bits)]())
    generator.set_state(state)
    return generator


ADAPTER = Adapter(arrays, _open, _live, {"numpy.Generator": _generator, "numpy.RandomState": _random_state})

"""numpy's arrays, dtypes and generators."""

import functools
from typing import Any

import numpy as np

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


ADAPTER = Adapter(arrays, _open, _live)

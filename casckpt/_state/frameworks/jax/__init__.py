"""The adapter for JAX's arrays and pytrees."""

from casckpt._state.adapter import Adapter
from casckpt._state.frameworks.jax import arrays, pytrees

ADAPTER = Adapter(arrays.ARRAYS, pytrees.open, pytrees.stateful)

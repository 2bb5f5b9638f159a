"""JAX state whose containers are not what they seem: namedtuples with static fields, and dicts that are shared."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from jax.example_libraries import optimizers

from casckpt import Run

pytestmark = pytest.mark.usefixtures("quick_compiling")


def parameters(value):
    return {"layer": {"w": jnp.full(3, value)}, "b": jnp.full(2, value)}


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_the_state_of_jaxs_example_optimizers(tmp_path):
    init, update, get = optimizers.adam(0.1)
    unbroken = init(parameters(1.0))
    for _ in range(3):
        state = {"optimizer": init(parameters(1.0))}
        with Run(tmp_path) as run:
            step = run.resume(state)
            state["optimizer"] = update(step, get(state["optimizer"]), state["optimizer"])
            run.save(step + 1, state)
        unbroken = update(step, get(unbroken), unbroken)
    assert step == 2
    assert_same(state["optimizer"], unbroken)


@struct.dataclass
class Frozen:
    params: dict


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Mutable:
    params: dict

    def tree_flatten(self):
        return (self.params,), None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children)


def test_only_mutable_pytrees_are_refilled(tmp_path):
    def build(value):
        return {"plain": parameters(value), "mutable": Mutable(parameters(1.0 + value))}

    saved = build(1.0) | {"frozen": Frozen(parameters(3.0)), "first": parameters(4.0), "second": parameters(5.0)}
    own, reference, shared = build(0.0), parameters(0.0), parameters(0.0)
    state = own | {"frozen": Frozen(reference), "first": shared, "second": shared}
    with Run(tmp_path) as run:
        run.save(1, saved)
        run.resume(state)
    assert_same(state, saved)
    assert_same(own, build(1.0))
    assert_same([reference, shared], [parameters(0.0)] * 2)

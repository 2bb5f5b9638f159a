"""Registered pytrees of any class and with any leaves, and optax's hyperparameters in a fork."""

import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import casckpt


def through(folder, saved, template, ref="latest", **options):
    with warnings.catch_warnings(), casckpt.Run(folder) as run:
        warnings.simplefilter("error", casckpt.CasckptWarning)
        run.save(1, saved)
    with casckpt.Run(folder, "main" if ref == "latest" else "fork") as run:
        assert run.resume(template, ref, **options) == 1
    return template


def test_a_model_with_functions_among_its_leaves(tmp_path):
    saved, fresh = (eqx.nn.MLP(2, 3, 4, 2, jax.nn.gelu, key=jax.random.key(seed)) for seed in (0, 1))
    assert eqx.tree_equal(through(tmp_path, {"model": saved}, {"model": fresh})["model"], saved)


class Normalised(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self):
        self.norm, self.dropout = eqx.nn.BatchNorm(3, "batch", mode="batch"), eqx.nn.Dropout(0.1)


def test_the_state_of_stateful_layers(tmp_path):
    def start():
        return dict(zip(("model", "statistics"), eqx.nn.make_with_state(Normalised)(), strict=True))

    def step(state):
        norm = jax.vmap(state["model"].norm, (0, None), (0, None), axis_name="batch")
        return state | {"statistics": norm(jnp.arange(6.0).reshape(2, 3), state["statistics"])[1]}

    saved = step(start())
    resumed = through(tmp_path, saved, start())
    assert eqx.tree_equal(jax.tree.leaves(step(resumed)), jax.tree.leaves(step(saved)))


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, squash, name):
        self.values, self.squash, self.name = values, squash, name

    def tree_flatten(self):
        return (self.values, self.squash), self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


def test_any_registered_class_keeps_the_templates_functions_and_static_fields(tmp_path):
    squash = functools.partial(jnp.clip, max=1)
    saved, fresh = Scaled(jnp.ones(2), jnp.tanh, "old"), Scaled(jnp.zeros(2), squash, "new")
    resumed = through(tmp_path, {"scaled": saved}, {"scaled": fresh})["scaled"]
    assert (resumed.values.tolist(), resumed.squash, resumed.name) == ([1, 1], squash, "new")


def injected(rate, steps):
    adam, weights = optax.inject_hyperparams(optax.adam)(rate), jnp.ones(2)
    state = adam.init(weights)
    for _ in range(steps):
        state = adam.update(weights, state)[1]
    return {"optimizer": state}


def test_a_fork_warns_of_injected_hyperparameters_or_keeps_them(tmp_path):
    with pytest.warns(casckpt.CasckptWarning, match="learning_rate=0.5 becomes 0.25"):
        through(tmp_path / "warned", injected(0.25, 2), injected(0.5, 0), "main:1")
    kept = through(tmp_path / "kept", injected(0.25, 2), injected(0.5, 0), "main:1", keep_hyperparameters=True)
    assert (kept["optimizer"].hyperparams["learning_rate"], kept["optimizer"].count) == (0.5, 2)

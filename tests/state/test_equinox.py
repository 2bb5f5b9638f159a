"""Registered pytrees of any class and with any leaves, and optax's hyperparameters in a fork."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import casckpt

pytestmark = pytest.mark.usefixtures("quick_compiling")


def through(folder, saved, template, ref="latest", **options):
    with casckpt.Run(folder) as run:
        run.save(1, saved)
    with casckpt.Run(folder, "main" if ref == "latest" else "fork") as run:
        assert run.resume(template, ref, **options) == 1
    return template


def test_a_model_with_functions_among_its_leaves(tmp_path):
    saved, fresh = (eqx.nn.MLP(3, 3, 3, 2, jax.nn.gelu, key=jax.random.key(seed)) for seed in (0, 1))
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


def injected(rate):
    return {"optimizer": optax.inject_hyperparams(optax.adam)(rate).init(jnp.ones(2))}


def stepped(state):
    return {"optimizer": optax.inject_hyperparams(optax.adam)(0.0).update(jnp.ones(2), state["optimizer"])[1]}


def rate_after(folder, state, name="main", ref="latest", **options):
    with casckpt.Run(folder, name) as run:
        assert run.resume(state) if name != "main" and run.steps() else run.resume(state, ref, **options)
        assert state["optimizer"].count == 1
        if name != "main":
            run.save(2, state)
    return state["optimizer"].hyperparams["learning_rate"]


def test_injected_hyperparameters_that_the_script_changed_apply_or_are_refused(tmp_path):
    with casckpt.Run(tmp_path) as run:
        run.resume(state := injected(0.25))
        state = stepped(state)
        state["optimizer"].hyperparams["learning_rate"] = jnp.float32(0.125)
        run.save(1, state)
        state["optimizer"].hyperparams["learning_rate"] = jnp.float32(0.0625)
        run.resume(state, allow_changes=["epochs"])
        assert state["optimizer"].hyperparams["learning_rate"] == 0.125
    with pytest.raises(casckpt.CasckptError, match=r"learning_rate=0.5 \(0.25 in .*=True.*=False"):
        rate_after(tmp_path, injected(0.5))
    assert rate_after(tmp_path, injected(0.5), keep_hyperparameters=True) == 0.5
    assert rate_after(tmp_path, injected(0.5), keep_hyperparameters=False) == 0.125
    assert rate_after(tmp_path, injected(0.25)) == rate_after(tmp_path, injected(0.25), "same", "main:1") == 0.125
    assert [rate_after(tmp_path, injected(0.5), "fork", "main:1") for _ in range(2)] == [0.5, 0.5]


def test_a_fork_of_a_run_that_never_resumed_has_its_own_injected_rate(tmp_path):
    forked = through(tmp_path, stepped(injected(0.25)), injected(0.5), "main:1")["optimizer"]
    assert (forked.hyperparams["learning_rate"], forked.count) == (0.5, 1)


def test_injected_hyperparameters_in_an_nnx_optimizer(tmp_path):
    def start(rate):
        model, chain = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.chain(optax.inject_hyperparams(optax.sgd)(rate))
        return {"optimizer": nnx.Optimizer(model, chain, wrt=nnx.Param)}

    with casckpt.Run(tmp_path) as run:
        run.resume(state := start(0.25))
        run.save(1, state)
    with casckpt.Run(tmp_path) as run, pytest.raises(casckpt.CasckptError, match=r"learning_rate=0\.5"):
        run.resume(start(0.5))
    with casckpt.Run(tmp_path, "fork") as run:
        run.resume(state := start(0.5), "main:1")
    assert state["optimizer"].opt_state[0].hyperparams["learning_rate"][...] == 0.5

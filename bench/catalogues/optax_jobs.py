"""Jobs for every optimizer of optax and optax.contrib, and for the wrappers that add state of their own."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from bench.catalogues import Case

# For whichever optimizer takes one of these and has no default for it.
_REQUIRED = {"base_optimizer": optax.sgd(0.01), "learning_rate": 0.01, "l2_norm_clip": 1.0, "noise_multiplier": 0.1}


def _loss(parameters: Any, inputs: Any) -> Any:
    return ((jax.numpy.tanh(inputs @ parameters["w"] + parameters["b"]) - inputs[:, :4]) ** 2).mean()


def _bits(leaf: Any) -> bytes:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()


class _OptaxJob:
    def __init__(self, optimizer: Any, update: Callable[..., Any], restarts: int) -> None:
        draw = partial(np.random.default_rng(restarts).standard_normal, dtype=np.float32)
        parameters = jax.device_put({"w": draw((6, 4)), "b": draw(4)})
        self.state = {"parameters": parameters, "optimizer": optimizer.init(parameters)}
        self._update = update

    def step(self, number: int) -> bytes:
        self.state.update(self._update(self.state, np.random.standard_normal((5, 6)).astype(np.float32)))
        return b"".join(map(_bits, jax.tree.leaves(self.state)))

    def save_own_files(self) -> bytes:
        """The leaves, to be put back into a template, as Orbax and flax do it."""
        return pickle.dumps(jax.tree.leaves(self.state))

    def load_own_files(self, saved: bytes) -> None:
        self.state = jax.tree.unflatten(jax.tree.structure(self.state), pickle.loads(saved))


def _case(name: str, make: Callable[[], Any]) -> Case:
    @jax.jit
    def update(state: Any, inputs: Any) -> Any:
        parameters, loss = state["parameters"], partial(_loss, inputs=inputs)
        value, gradients = jax.value_and_grad(loss)(parameters)
        if name == "dpsgd":
            gradients = jax.vmap(jax.grad(_loss), (None, 0))(parameters, inputs[:, None])
        extras = {"lbfgs": {"value": value, "grad": gradients, "value_fn": loss}, "sophia": {"obj_fn": loss}, "sam": {}}
        optimizer = optax.with_extra_args_support(make())
        extra = extras.get(name, {"value": value})
        updates, moments = optimizer.update(gradients, state["optimizer"], parameters, **extra)
        return {"parameters": optax.apply_updates(parameters, updates), "optimizer": moments}

    return Case(name, lambda restarts: _OptaxJob(make(), update, restarts))


def _with_arguments(function: Callable[..., Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "key":
            arguments[name] = jax.random.key(0)
        elif name in _REQUIRED and parameter.default is parameter.empty:
            arguments[name] = _REQUIRED[name]
    return function(**arguments)


def optimizers() -> Iterator[Case]:
    aliases = [each for each in vars(optax).values() if getattr(each, "__module__", "") == "optax._src.alias"]
    for function in filter(inspect.isfunction, [*aliases, *vars(optax.contrib).values()]):
        if "learning_rate" in inspect.signature(function).parameters or function in aliases:
            yield _case(function.__name__, partial(_with_arguments, function))
    adam, schedule = optax.adam(0.01), optax.cosine_decay_schedule(0.01, 20)
    wrapped = {
        "MultiSteps": optax.MultiSteps(adam, 3),
        "apply_if_finite": optax.apply_if_finite(adam, 2),
        "ema": optax.chain(optax.clip_by_global_norm(1), adam, optax.ema(0.9)),
        "flatten": optax.flatten(adam),
        "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(schedule),
        "masked": optax.masked(adam, {"w": True, "b": False}),
        "mechanize": optax.contrib.mechanize(adam),
        "multi_transform": optax.multi_transform({0: adam, 1: optax.sgd(schedule, 0.9)}, {"w": 0, "b": 1}),
        "reduce_on_plateau": optax.chain(adam, optax.contrib.reduce_on_plateau(patience=1)),
        "sam": optax.contrib.sam(adam, optax.sgd(0.01), sync_period=3),
    }
    for name, optimizer in wrapped.items():
        yield _case(name, lambda optimizer=optimizer: optimizer)

"""An Equinox and optax loop. Kill it and run it again: it ends with the same bits.

python equinox_loop.py REMOTE      a folder, s3://..., gs://... or hf://...
"""

import sys

import equinox as eqx
import jax
import optax

import casckpt

TOTAL = 60

model = eqx.nn.MLP(16, 1, width_size=64, depth=2, activation=jax.nn.gelu, key=jax.random.key(0))
adamw = optax.adamw(optax.cosine_decay_schedule(1e-2, TOTAL))
state = {"model": model, "optimizer": adamw.init(eqx.filter(model, eqx.is_array)), "key": jax.random.key(1)}


@eqx.filter_jit
def train_step(state):
    key, batch_key = jax.random.split(state["key"])
    x = jax.random.normal(batch_key, (8, 16))
    y = jax.numpy.sin(x).sum(1, keepdims=True)
    model = state["model"]
    loss, grads = eqx.filter_value_and_grad(lambda model: optax.squared_error(jax.vmap(model)(x), y).mean())(model)
    updates, moments = adamw.update(grads, state["optimizer"], eqx.filter(model, eqx.is_array))
    return loss, {"model": eqx.apply_updates(model, updates), "optimizer": moments, "key": key}


with casckpt.Run("ckpt", keep=casckpt.Keep(last=2), remotes=[sys.argv[1]], every=10) as run:
    # `resume` replaces the entries of `state`. The activation functions stay those of the model above.
    for step in range(run.resume(state) + 1, TOTAL + 1):
        loss, state = train_step(state)
        print(f"step {step}: loss {loss:.4f}")
        if run.due(step) or step == TOTAL:
            run.save(step, state, metrics={"loss": loss})
        if run.should_stop:
            break

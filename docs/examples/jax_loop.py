"""A flax nnx and optax loop; torch is not needed. Kill it and run it again: it ends with the same bits.

python jax_loop.py REMOTE      a folder, s3://..., gs://... or hf://...
"""

import sys

import jax
import optax
from flax import nnx

import casckpt

TOTAL = 60

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(16, 64, rngs=rngs), nnx.gelu, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
)
optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(1e-2, TOTAL)), wrt=nnx.Param)
state = {"model": model, "optimizer": optimizer, "key": jax.random.key(1)}


@nnx.jit
def train_step(model, optimizer, key):
    key, batch_key = jax.random.split(key)
    x = jax.random.normal(batch_key, (8, 16))
    y = jax.numpy.sin(x).sum(1, keepdims=True)
    loss, grads = nnx.value_and_grad(lambda model: optax.squared_error(model(x), y).mean())(model)
    optimizer.update(model, grads)
    return loss, key


with casckpt.Run("ckpt", keep=casckpt.Keep(last=2), remotes=[sys.argv[1]], every=10) as run:
    for step in range(run.resume(state) + 1, TOTAL + 1):
        # nnx objects are restored in place. Arrays are replaced, so the key is read from `state`.
        loss, state["key"] = train_step(model, optimizer, state["key"])
        print(f"step {step}: loss {loss:.4f}")
        if run.due(step) or step == TOTAL:
            run.save(step, state, metrics={"loss": loss})
        if run.should_stop:
            break

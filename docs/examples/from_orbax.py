"""Goes on from an Orbax checkpoint the first time, and from the store after that."""

import os

import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import casckpt

params = {"w": jnp.zeros((2, 3))}
state = {"params": params, "optimizer": optax.adam(1e-3).init(params)}

with casckpt.Run("ckpt") as run:
    step = run.resume(state)
    if not run.steps():
        with ocp.CheckpointManager(os.path.abspath("orbax")) as manager:
            step = manager.latest_step()
            state = manager.restore(step, args=ocp.args.StandardRestore(state))
        run.save(step, state)
    print(f"training goes on from step {step}")

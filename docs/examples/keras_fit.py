"""Keras 3's `fit`, saved after each epoch. Killed and run again, it ends with the same bits.

KERAS_BACKEND=jax python keras_fit.py REMOTE      or KERAS_BACKEND=torch
"""

import sys

import keras
import numpy as np
from keras import layers

import casckpt

EPOCHS = 6

keras.utils.set_random_seed(0)
x = np.random.standard_normal((64, 16)).astype("float32")
y = np.sin(x).sum(1, keepdims=True)
model = keras.Sequential([keras.Input((16,)), layers.Dense(64, "gelu"), layers.Dropout(0.1, seed=0), layers.Dense(1)])
model.compile(keras.optimizers.AdamW(1e-2), "mse")
state = {"model": model}

with casckpt.Run("ckpt", keep=casckpt.Keep(last=2), remotes=[sys.argv[1]], time_limit="8h") as run:
    for epoch in range(run.resume(state) + 1, EPOCHS + 1):
        # Keras's own shuffling starts over with each call of fit. numpy's generator is saved.
        order = np.random.permutation(len(x))
        (loss,) = model.fit(x[order], y[order], batch_size=8, shuffle=False, verbose=0).history["loss"]
        print(f"epoch {epoch}: loss {loss:.4f}")
        run.save(epoch, state, metrics={"loss": loss})
        if run.should_stop:
            break

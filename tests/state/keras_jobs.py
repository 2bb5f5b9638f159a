"""Keras under the backend that KERAS_BACKEND names. `test_keras.py` runs this file in a process for each."""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from casckpt import CasckptError, Run

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "keras_fit.py"
X = np.random.default_rng(0).standard_normal((16, 4), dtype=np.float32) + 3
Y = np.sin(X).sum(1, keepdims=True)
only_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the torch backend")


def bits(*owners):
    return [variable.numpy().tobytes() for owner in owners for variable in owner.variables]


def train(model, *batches):
    for batch in batches:
        model.train_on_batch(X[batch % 4 :: 4], Y[batch % 4 :: 4])


def functional(seed):
    """Each call gives its layers new names, as a notebook cell that is run again does."""
    keras.utils.set_random_seed(seed)
    inputs, shared = keras.Input((4,)), layers.Dense(4, "tanh", lora_rank=2)
    hidden = layers.Dropout(0.3)(layers.BatchNormalization()(shared(shared(inputs))))
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    rate = optimizers.schedules.CosineDecay(0.1, 10)
    inner = optimizers.AdamW(rate, use_ema=True, gradient_accumulation_steps=2)
    model.compile(optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2), "mse", metrics=["mae"])
    return model


def sequential(seed, optimizer="adam"):
    keras.utils.set_random_seed(seed)
    # Unseeded, torch's dropout shares the generator that each call of `fit` draws from.
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dropout(0.3, seed=seed), layers.Dense(1)])
    if optimizer:
        model.compile(optimizer, "mse")
    return model


def saved(folder, state):
    with Run(folder) as run:
        run.save(1, state)


def resumed(folder, state, **options):
    with Run(folder) as run:
        assert run.resume(state, **options) == 1
    return state


def test_a_compiled_model_resumes_twice(tmp_path):
    unbroken = functional(0)
    train(unbroken, *range(6))
    for seed, batches in enumerate([(0, 1, 2), (3,), (4, 5)]):
        model = functional(seed)
        with Run(tmp_path) as run:
            state = {"model": model}
            assert run.resume(state) == batches[0] and state["model"] is model
            train(model, *batches)
            run.save(batches[-1] + 1, state)
    assert bits(model, model.optimizer) == bits(unbroken, unbroken.optimizer)


def test_a_save_in_the_middle_of_fit(tmp_path):
    def fit(model, rows, **options):
        model.fit(X[rows], Y[rows], batch_size=4, shuffle=False, verbose=0, **options)

    unbroken = sequential(0)
    with Run(tmp_path) as run:

        def save(batch, logs):
            if batch == 1:
                if keras.backend.backend() == "jax":
                    with pytest.raises(CasckptError, match="Put the model first"):
                        run.save(1, {"optimizer": unbroken.optimizer})
                run.save(1, {"model": unbroken})

        fit(unbroken, slice(16), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=save)])
    model = resumed(tmp_path, {"model": sequential(1)})["model"]
    fit(model, slice(8, 16))
    assert bits(model, model.optimizer) == bits(unbroken, unbroken.optimizer)


class Pair(keras.Model):
    def __init__(self, order="qk"):
        super().__init__()
        for name in order:
            setattr(self, name, layers.Dense(4))
            getattr(self, name).build((None, 4))
        self.built = True


def step(optimizer, variables):
    optimizer.apply([keras.random.normal(each.shape) for each in variables], variables)


def test_layers_go_by_their_attributes_and_moments_are_never_swapped(tmp_path):
    model, swapped = Pair("qk"), Pair("kq")
    for each in (model, swapped):
        each.compile("adam")
    step(model.optimizer, model.trainable_variables)
    saved(tmp_path, {"model": model})
    with pytest.raises(CasckptError, match="in another order"):
        resumed(tmp_path, {"model": swapped})
    resumed(tmp_path, {"model": swapped}, only="model.weights")
    assert bits(swapped.q, swapped.k) == bits(model.q, model.k)


def test_a_model_with_an_optimizer_for_each_part(tmp_path):
    def start():
        model = Pair()
        model.for_q, model.for_k = optimizers.Adam(), optimizers.SGD(momentum=0.9)
        return model

    def go_on(model):
        step(model.for_q, model.q.trainable_variables)
        step(model.for_k, model.k.trainable_variables)
        return bits(model, model.for_q, model.for_k)

    model = start()
    go_on(model)
    saved(tmp_path, {"model": model})
    assert go_on(model) == go_on(resumed(tmp_path, {"model": start()})["model"])


def test_the_objects_of_a_custom_loop(tmp_path):
    def start():
        objects = {"model": Pair(), "optimizer": optimizers.Adam(), "metric": keras.metrics.Mean()}
        return objects | {"seeds": keras.random.SeedGenerator(), "count": keras.Variable(0.0)}

    def go_on(state):
        step(state["optimizer"], state["model"].trainable_variables)
        state["metric"](state["count"].assign_add(keras.random.normal((), seed=state["seeds"])))
        return bits(state["model"], state["optimizer"], state["metric"])

    state, fresh = start(), start()
    go_on(state)
    saved(tmp_path, state)
    expected = go_on(state)
    with pytest.raises(CasckptError, match=r"Call optimizer\.build"):
        resumed(tmp_path, fresh)
    fresh["optimizer"].build(fresh["model"].trainable_variables)
    assert go_on(resumed(tmp_path, fresh)) == expected


def test_layers_that_keep_more_than_variables(tmp_path):
    class Counting(layers.Identity):
        count = 0

        def save_own_variables(self, store):
            store["count"] = self.count

        def load_own_variables(self, store):
            self.count = store["count"]

    def start():
        return keras.Sequential([keras.Input((4,)), layers.Normalization(), Counting()])

    model = start()
    model.layers[0].adapt(X)
    model.layers[1].count = 7
    saved(tmp_path, {"model": model})
    fresh = resumed(tmp_path, {"model": start()})["model"]
    assert fresh.layers[1].count == 7
    assert np.array_equal(*(keras.ops.convert_to_numpy(each(X)) for each in (fresh, model)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sequential(1, None), "Compile it before resume"),
        (lambda: sequential(1, optimizers.Adam(amsgrad=True)), "is not in the checkpoint"),
        (lambda: sequential(1, "adamax"), "another kind"),
        (lambda: keras.Sequential([layers.Dense(4), layers.Dropout(0.3), layers.Dense(1)]), "Build the model"),
    ],
)
def test_a_model_that_does_not_match_is_refused_unchanged(tmp_path, make, message):
    model, other = sequential(0), make()
    step(model.optimizer, model.trainable_variables)
    saved(tmp_path, {"model": model})
    before = bits(other)
    with pytest.raises(CasckptError, match=message):
        resumed(tmp_path, {"model": other})
    assert bits(other) == before


@only_torch
def test_the_buffers_of_a_wrapped_torch_module(tmp_path):
    import torch

    model, fresh = (layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4)) for _ in range(2))
    model(X, training=True)
    saved(tmp_path, {"model": model})
    resumed(tmp_path, {"model": fresh})
    assert model.module.running_mean.any() and torch.equal(fresh.module.running_mean, model.module.running_mean)


@only_torch
def test_a_model_that_was_stored_as_a_torch_module(tmp_path):
    def start(seed):
        keras.utils.clear_session()
        return sequential(seed)

    model = start(0)
    saved(tmp_path, {"model": model.state_dict()})
    assert bits(resumed(tmp_path, {"model": start(1)})["model"].layers[0]) == bits(model.layers[0])


def test_the_example_is_interrupted_and_resumes_on_an_empty_disk(tmp_path, monkeypatch):
    def run_example(disk, remote, interrupt_at=None):
        lines = []

        def watch(line):
            lines.append(line.split(":")[0])
            if lines[-1] == interrupt_at:
                raise KeyboardInterrupt

        (tmp_path / disk).mkdir()
        monkeypatch.chdir(tmp_path / disk)
        monkeypatch.setattr(sys, "argv", ["keras_fit.py", str(tmp_path / remote)])
        model = runpy.run_path(str(EXAMPLE), {"print": watch})["model"]
        return lines[0], bits(model, model.optimizer)

    with pytest.raises(KeyboardInterrupt):
        run_example("first", "broken", "epoch 4")
    assert run_example("second", "broken") == ("epoch 4", run_example("third", "unbroken")[1])


def test_an_edited_learning_rate_applies_in_a_fork_and_is_refused_in_a_restart(tmp_path):
    def rate_after(rate, name="main", **options):
        model = sequential(0, optimizers.Adam(rate))
        with Run(tmp_path, name) as run:
            assert run.resume({"model": model}, **options) or run.resume({"model": model}, "main:1")
            if name != "main":
                run.save(2, {"model": model})
        assert model.optimizer.iterations.numpy() == 1
        return float(model.optimizer.learning_rate.numpy())

    base = sequential(0, optimizers.Adam(0.25))
    with Run(tmp_path) as run:
        run.resume({"model": base})
        train(base, 0)
        base.optimizer.learning_rate = 0.125
        run.save(1, {"model": base})
    with pytest.raises(CasckptError, match=r"learning_rate=0\.5 \(0\.25 in .*=True.*=False"):
        rate_after(0.5)
    assert [rate_after(0.5, keep_hyperparameters=keep) for keep in (True, False)] == [0.5, 0.125]
    assert [rate_after(0.25), rate_after(0.25, "same")] == [0.125, 0.125]
    assert [rate_after(0.5, "fork") for _ in range(2)] == [0.5, 0.5]


class Vocabulary(layers.Layer):
    """Keeps its words as Keras's own lookup layers do, which need TensorFlow."""

    words = ""

    def call(self, inputs):
        return inputs

    def save_assets(self, folder):
        Path(folder, "vocabulary.txt").write_text(self.words)

    def load_assets(self, folder):
        self.words = Path(folder, "vocabulary.txt").read_text()


def test_assets_resume(tmp_path):
    trained, fresh = (keras.Sequential([keras.Input((4,)), Vocabulary(), layers.Dense(1)]) for _ in range(2))
    trained.layers[0].words = "word\n" * 2000
    saved(tmp_path, {"model": trained})
    assert resumed(tmp_path, {"model": fresh})["model"].layers[0].words == trained.layers[0].words

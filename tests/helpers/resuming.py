"""The check that a torch training state continues bit for bit after a restart."""

import warnings

import torch

import casckpt


def train(state, steps=3):
    """Gives the model's outputs, which depend on every bit of the state and of the global generator."""
    model, optimizer, outputs = state["model"], state["optimizer"], []
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.randn(4, 64))
        output.square().mean().backward()
        optimizer.step()
        if "scheduler" in state:
            state["scheduler"].step()
        outputs.append(output.tolist())
    return outputs


def start(build, seed):
    torch.manual_seed(seed)
    return build()


def assert_resumes_twice(folder, build, rebuild=None, seeds=(0, 1, 2)):
    """Each restart has its own seed, so that whatever is not restored shows. casckpt must not warn."""
    expected, outputs = train(start(build, seeds[0]), 9), []
    for restarts, seed in enumerate(seeds):
        state = start(rebuild if rebuild and restarts else build, seed)
        with warnings.catch_warnings(), casckpt.Run(folder) as run:
            warnings.simplefilter("error", casckpt.CasckptWarning)
            assert run.resume(state) == restarts
            outputs += train(state)
            run.save(restarts + 1, state)
    assert outputs == expected
    return state


def save(folder, state, name="main", **options):
    with casckpt.Run(folder, name, **options) as run:
        run.save(1, state)


def resume(folder, state, **options):
    with casckpt.Run(folder) as run:
        assert run.resume(state, **options) == 1
    return state

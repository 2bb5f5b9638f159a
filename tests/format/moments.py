"""A small torch training state, and what a compact copy of it has to look like."""

import copy

import torch
from torch import nn, optim

from tests.helpers.launching import assert_same

ADAM = {"exp_avg", "exp_avg_sq"}


def training(make=optim.AdamW, steps=3, dtype=torch.float32, width=48, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(width, width, False), nn.Tanh(), nn.Linear(width, 1, False)).to(dtype))
    optimizer = make(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, width, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def state_dicts(state):
    return copy.deepcopy({name: part.state_dict() for name, part in state.items()})


def assert_compact(loaded, saved):
    assert loaded.dtype == saved.dtype and not torch.equal(loaded, saved)
    assert torch.allclose(loaded, saved, rtol=0.5, atol=0)
    assert set(torch.frexp(loaded.float())[0].abs().unique().tolist()) <= {0, 0.5, 0.75}


def assert_only_rounded(loaded, saved, keys=ADAM):
    """Of two `state_dicts`."""
    expected = copy.deepcopy(saved)
    for number, state in saved["optimizer"]["state"].items():
        for key in keys:
            assert_compact(loaded["optimizer"]["state"][number][key], state[key])
            expected["optimizer"]["state"][number][key] = loaded["optimizer"]["state"][number][key]
    assert_same(loaded, expected)

"""Where `resume` must not guess: the names, shapes and memory layouts of weights and moments."""

import sys

import numpy as np
import psutil
import pytest
import torch
from torch import nn, optim

import casckpt
from tests.helpers.launching import launch
from tests.helpers.resuming import assert_resumes_twice, resume, save


class Attention(nn.Module):
    def __init__(self, order):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(64, 64))

    def forward(self, inputs):
        return self.q(inputs) * self.k(inputs).tanh()


@pytest.mark.parametrize(
    "make",
    [
        lambda model: optim.Adam(model.named_parameters()),
        lambda model: optim.Adam(model.parameters()),
        lambda model: optim.Adam([{"params": model.parameters(), "lr": 0.1}]),
    ],
)
def test_moments_follow_their_parameters_names(tmp_path, make):
    def build(order):
        model = Attention(order)
        return {"optimizer": make(model), "model": model}

    assert_resumes_twice(tmp_path, lambda: build("qk"), lambda: build("kq"))


class Growing(nn.Module):
    """As in Gaussian splatting or a growing vocabulary, the checkpoint decides how large it is."""

    def __init__(self, rows):
        super().__init__()
        self.points = nn.Parameter(torch.randn(rows, 64))

    def forward(self, inputs):
        return inputs @ self.points.T

    def load_state_dict(self, state, strict=True):
        self.points.data = torch.empty_like(state["points"])
        return super().load_state_dict(state, strict)


def with_adam(model):
    return {"model": model, "optimizer": optim.Adam(model.parameters())}


def test_a_module_that_resizes_itself_as_it_loads(tmp_path):
    assert_resumes_twice(tmp_path, lambda: with_adam(Growing(7)), lambda: with_adam(Growing(2)))


def test_a_loader_of_its_own_that_refuses_a_shape_leaves_all_as_it_was(tmp_path):
    class Checked(nn.Sequential):
        def load_state_dict(self, *arguments, **options):
            return super().load_state_dict(*arguments, **options)

    save(tmp_path, {"epoch": 3, "model": Checked(nn.Linear(2, 2), nn.Linear(2, 3))})
    state = {"epoch": 0, "model": Checked(nn.Linear(2, 2), nn.Linear(2, 4))}
    before = state["model"][0].weight.clone()
    with pytest.raises(casckpt.CasckptError, match=r"(?s)nothing was restored.*model.1.weight has shape \(4, 2\)"):
        resume(tmp_path, state)
    assert state["epoch"] == 0 and torch.equal(state["model"][0].weight, before)


def test_a_lazy_module_and_its_optimizer_before_any_forward_pass(tmp_path):
    assert_resumes_twice(tmp_path, lambda: with_adam(nn.LazyLinear(3)))


class Preconditioned(optim.Optimizer):
    """Its preconditioner is column-major, as the results of `eigh` and `qr` are."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        state = self.state[weight]
        if not state:
            state["basis"] = torch.linalg.qr(torch.randn(64, 64)).Q
        weight -= weight.grad @ state["basis"]


def test_optimizer_state_keeps_its_memory_layout(tmp_path):
    def build():
        model = nn.Linear(64, 64, bias=False)
        return {"model": model, "optimizer": Preconditioned(model.parameters())}

    state = assert_resumes_twice(tmp_path, build)
    assert state["optimizer"].state[state["model"].weight]["basis"].stride() == (1, 64)


def test_a_new_array_keeps_its_memory_layout(tmp_path):
    saved = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    save(tmp_path, {"array": saved})
    resumed = resume(tmp_path, {"array": None})["array"]
    assert resumed.strides == saved.strides and np.array_equal(resumed, saved)


def resume_under_a_limit(rank, folder):
    import resource

    model = nn.Embedding(25_000, 1024, _weight=torch.arange(25_000.0)[:, None].repeat(1, 1024))
    with casckpt.Run(folder, threads=1, background=False) as run:
        run.save(1, {"model": model})
        model.weight.data.zero_()
        # Room for four fifths of a second copy.
        limit = psutil.Process().memory_info().vms + model.weight.nbytes * 4 // 5
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert run.resume({"model": model}) == 1
        for extreme in (model.weight.amin(1), model.weight.amax(1)):
            assert torch.equal(extreme, torch.arange(25_000.0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_resuming_in_place_streams_under_a_memory_limit(tmp_path):
    launch(1, resume_under_a_limit, tmp_path, init=False)

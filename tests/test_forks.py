"""Forks and sweeps: optimizer options that the template set otherwise than the checkpoint."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import casckpt
from tests.resuming import save, train

SCHEDULERS = {
    "lambda": lambda o, rate: lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    "exponential": lambda o, rate: lr_scheduler.ExponentialLR(o, 0.5),
    "cosine with a floor": lambda o, rate: lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.001),
    "warm restarts": lambda o, rate: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "one cycle": lambda o, rate: lr_scheduler.OneCycleLR(o, rate, total_steps=12),
    "cyclic": lambda o, rate: lr_scheduler.CyclicLR(o, rate, 3 * rate, step_size_up=2),
    "warm-up, then cosine": lambda o, rate: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=5), lr_scheduler.CosineAnnealingLR(o, 10)], [5]
    ),
}


def training(rate, scheduler=None, **options):
    model = nn.Linear(64, 2)
    state = {"model": model, "optimizer": optim.AdamW(model.parameters(), rate, **options)}
    return state | ({"scheduler": scheduler(state["optimizer"], rate)} if scheduler else {})


def save_base(folder, state, **options):
    train(state)
    save(folder, state, "base", **options)
    return state


def fork(folder, state, **options):
    with casckpt.Run(folder, "fork") as run:
        assert run.resume(state, "base:latest", **options) == 1
    return state


def group_of(state):
    return state["optimizer"].param_groups[0]


def rates(state, steps):
    """The rate of each of the next steps."""
    return [(float(group_of(state)["lr"]), train(state, 1))[0] for _ in range(steps)]


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", casckpt.CasckptWarning)
        yield


def test_a_fork_warns_of_the_options_that_it_overwrites(tmp_path):
    save_base(tmp_path, training(0.01))
    with pytest.warns(casckpt.CasckptWarning, match=r"lr=0.03 becomes 0.01, weight_decay=0.5 .*keep_hyperparameters"):
        state = fork(tmp_path, training(0.03, weight_decay=0.5))
    assert group_of(state)["lr"] == 0.01


def test_allow_changes_warns_too_but_a_plain_restart_does_not(tmp_path):
    save_base(tmp_path, training(0.01), config={"lr": 0.01})
    with casckpt.Run(tmp_path, "base") as run:
        run.resume(training(0.03))
    with casckpt.Run(tmp_path, "base", config={"lr": 0.03}) as run:  # noqa: SIM117
        with pytest.warns(casckpt.CasckptWarning, match="lr=0.03 becomes 0.01"):
            run.resume(training(0.03), allow_changes=["lr"])


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_rate_that_only_the_scheduler_moved_is_no_reason_to_warn(tmp_path, scheduler):
    base = save_base(tmp_path, training(0.01, scheduler))
    assert rates(fork(tmp_path, training(0.01, scheduler)), 4) == rates(base, 4)


def test_kept_options_go_with_the_saved_moments(tmp_path):
    base = save_base(tmp_path, training(0.01))
    state = fork(tmp_path, training(0.03, betas=(0.5, 0.6), weight_decay=0.5), keep_hyperparameters=True)
    assert [group_of(state)[name] for name in ("lr", "betas", "weight_decay")] == [0.03, (0.5, 0.6), 0.5]
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (state, base)), rtol=0, atol=0)


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_kept_rate_holds_through_a_scheduler(tmp_path, scheduler, scheduler_first):
    save_base(tmp_path, training(0.01, scheduler))
    state = training(0.03, scheduler)
    fork(tmp_path, dict(reversed(state.items())) if scheduler_first else state, keep_hyperparameters=True)
    expected = rates(training(0.03, scheduler), 9)[3:]
    assert state["scheduler"].get_last_lr() == pytest.approx(expected[:1])
    assert rates(state, 6) == pytest.approx(expected)

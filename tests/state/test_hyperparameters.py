"""Forks, sweeps and edited scripts: whose hyperparameters hold after a resume."""

import itertools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import casckpt
from casckpt._state.frameworks.torch import options
from tests.helpers.resuming import train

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

BOTH_WAYS_OUT = r"keep_hyperparameters=True.*keep_hyperparameters=False"


def training(rate, scheduler=None, **options):
    model = nn.Linear(64, 2)
    state = {"model": model, "optimizer": optim.AdamW(model.parameters(), rate, **options)}
    return state | ({"scheduler": scheduler(state["optimizer"], rate)} if scheduler else {})


def save_base(folder, state, *, resumes=True, by_hand=None, **options):
    with casckpt.Run(folder, "base", **options) as run:
        assert not resumes or run.resume(state) == 0
        train(state)
        if by_hand:
            group_of(state)["lr"] = by_hand
        run.save(1, state)
    return state


def restart(folder, state, name="base", **options):
    with casckpt.Run(folder, name) as run:
        assert run.resume(state, **options)
    return state


def fork(folder, state, name="fork", **options):
    with casckpt.Run(folder, name) as run:
        step = run.resume(state) or run.resume(state, "base:latest", **options)
        run.save(step + 1, state)
    return state


def group_of(state):
    return state["optimizer"].param_groups[0]


def rates(state, steps):
    """The rate of each of the next steps."""
    return [(float(group_of(state)["lr"]), train(state, 1))[0] for _ in range(steps)]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_fork_has_its_own_options_and_the_saved_moments_also_when_restarted(tmp_path, resumes):
    base = save_base(tmp_path, training(0.01), resumes=resumes)
    for _ in range(2):
        state = fork(tmp_path, training(0.03, betas=(0.5, 0.6), weight_decay=0.5))
        assert [group_of(state)[name] for name in ("lr", "betas", "weight_decay")] == [0.03, (0.5, 0.6), 0.5]
        torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (state, base)), rtol=0, atol=0)


def test_allow_changes_applies_the_new_rate(tmp_path):
    save_base(tmp_path, training(0.01), config={"lr": 0.01})
    with casckpt.Run(tmp_path, "base", config={"lr": 0.03}) as run:
        run.resume(state := training(0.03), allow_changes=["lr"])
    assert group_of(state)["lr"] == 0.03


@pytest.mark.parametrize(("resumes", "by_hand"), [(True, None), (True, 0.002), (False, 0.002)])
def test_an_edited_rate_is_refused_and_one_set_by_hand_is_no_edit(tmp_path, resumes, by_hand):
    save_base(tmp_path, training(0.01), resumes=resumes, by_hand=by_hand)
    edited = training(0.03)
    with pytest.raises(casckpt.CasckptError, match=rf"lr=0.03 \(0.01 in the checkpoint\).*{BOTH_WAYS_OUT}"):
        restart(tmp_path, edited)
    assert not edited["optimizer"].state
    assert group_of(restart(tmp_path, edited, keep_hyperparameters=True))["lr"] == 0.03
    assert group_of(restart(tmp_path, training(0.03), keep_hyperparameters=False))["lr"] == (by_hand or 0.01)
    for keep in (None, True):
        assert group_of(restart(tmp_path, training(0.01), keep_hyperparameters=keep))["lr"] == (by_hand or 0.01)
    # The rate that training had reached holds beside an option that was changed.
    forked = group_of(fork(tmp_path, training(0.01, weight_decay=0.5)))
    assert (forked["lr"], forked["weight_decay"]) == (by_hand or 0.01, 0.5)


def test_each_group_has_its_own_rate(tmp_path):
    def grouped(bias_rate):
        model = nn.Linear(64, 2)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": bias_rate}]
        return {"model": model, "optimizer": optim.SGD(groups, 0.01)}

    save_base(tmp_path, grouped(0.1), by_hand=0.002)
    with pytest.raises(casckpt.CasckptError, match=r"lr=0.2 \(0.1 in"):
        restart(tmp_path, grouped(0.2))
    assert [group["lr"] for group in fork(tmp_path, grouped(0.2))["optimizer"].param_groups] == [0.002, 0.2]


class Holder:
    def __init__(self, state):
        self.optimizer, self.scheduler = state["optimizer"], state["scheduler"]

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


def test_an_optimizer_in_an_object_of_the_scripts_own(tmp_path):
    base, edited = (training(rate, SCHEDULERS["lambda"]) for rate in (0.01, 0.03))
    train(base)
    with casckpt.Run(tmp_path, "base") as run:
        run.save(1, {"all": Holder(base)})
    with pytest.raises(casckpt.CasckptError, match=BOTH_WAYS_OUT):
        restart(tmp_path, {"all": Holder(edited)})
    fork(tmp_path, {"all": Holder(edited)})
    assert rates(edited, 3) == pytest.approx([3 * rate for rate in rates(base, 3)])


def test_groups_in_another_order_are_refused_under_a_scheduler(tmp_path):
    def grouped(order):
        model = nn.Linear(64, 2)
        optimizer = optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.1}][::order], 0.01)
        return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS["lambda"](optimizer, None)}

    save_base(tmp_path, grouped(1))
    with pytest.raises(casckpt.CasckptError, match="List the groups as they were saved"):
        restart(tmp_path, grouped(-1), keep_hyperparameters=False)


def test_a_rate_that_a_plateau_reduced_is_no_edit(tmp_path):
    def start(rate):
        state = training(rate)
        return state | {"plateau": lr_scheduler.ReduceLROnPlateau(state["optimizer"], factor=0.5, patience=0)}

    state = start(0.01)
    for _ in range(3):
        state["plateau"].step(1.0)
    save_base(tmp_path, state, resumes=False)
    assert group_of(restart(tmp_path, start(0.01)))["lr"] == group_of(fork(tmp_path, start(0.01)))["lr"] == 0.0025
    assert group_of(fork(tmp_path, start(0.03), "other"))["lr"] == 0.03


@pytest.mark.parametrize(("resumes", "allowed"), [(True, ()), (True, ["epochs"]), (False, ["epochs"])])
def test_a_rollback_with_the_live_optimizer_gets_the_rate_of_that_step(tmp_path, resumes, allowed):
    state = training(0.01)
    with casckpt.Run(tmp_path) as run:
        assert not resumes or run.resume(state) == 0
        for step in (1, 2, 3):
            train(state, 1)
            group_of(state)["lr"] = 0.01 / step
            run.save(step, state)
        for step in (2, 1):
            run.resume(state, step, allow_changes=allowed)
            assert group_of(state)["lr"] == 0.01 / step
        group_of(state)["lr"] = 0.0001
        run.resume(state, 2, keep_hyperparameters=True)
        assert group_of(state)["lr"] == 0.0001
        run.save(3, state)
    assert group_of(restart(tmp_path, training(0.01), "main"))["lr"] == 0.0001


def test_a_sweep_may_set_the_rate_of_one_live_optimizer(tmp_path):
    state = save_base(tmp_path, training(0.01))
    for rate in (0.02, 0.03):
        group_of(state)["lr"] = rate
        with casckpt.Run(tmp_path, f"at-{rate}") as run:
            run.resume(state, "base:latest")
        assert group_of(state)["lr"] == rate


def test_a_fork_that_took_the_saved_rate_restarts_and_can_change_its_mind(tmp_path):
    save_base(tmp_path, training(0.01))
    for _ in range(2):
        assert group_of(fork(tmp_path, training(0.03), keep_hyperparameters=False))["lr"] == 0.01
    assert group_of(restart(tmp_path, training(0.01), "fork"))["lr"] == 0.01
    assert group_of(restart(tmp_path, training(0.03), "fork", keep_hyperparameters=True))["lr"] == 0.03


def test_a_step_that_does_not_say_what_was_built_refuses_no_script(tmp_path, monkeypatch):
    with monkeypatch.context() as as_in_the_old_release:
        as_in_the_old_release.setattr(options, "record", lambda optimizer: None)
        save_base(tmp_path, training(0.01), by_hand=0.002)
    assert group_of(restart(tmp_path, training(0.01)))["lr"] == 0.002
    assert group_of(fork(tmp_path, training(0.03)))["lr"] == 0.03


def test_a_kernel_chosen_by_the_hardware_is_no_edit(tmp_path):
    save_base(tmp_path, training(0.01, foreach=True))
    assert restart(tmp_path, training(0.01, foreach=False))["optimizer"].state


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_rate_that_only_the_scheduler_moved_is_no_edit(tmp_path, scheduler):
    expected = rates(save_base(tmp_path, training(0.01, scheduler)), 4)
    assert rates(restart(tmp_path, training(0.01, scheduler)), 4) == expected
    assert rates(fork(tmp_path, training(0.01, scheduler)), 4) == expected
    with pytest.raises(casckpt.CasckptError, match=BOTH_WAYS_OUT):
        restart(tmp_path, training(0.03, scheduler))


@pytest.mark.parametrize(("name", "scheduler_first"), list(zip(SCHEDULERS, itertools.cycle([False, True]))))
def test_a_new_rate_holds_through_a_scheduler(tmp_path, name, scheduler_first):
    scheduler = SCHEDULERS[name]
    save_base(tmp_path, training(0.01, scheduler), resumes=scheduler_first)
    expected = rates(training(0.03, scheduler), 9)[3:]
    for _ in range(2):
        state = training(0.03, scheduler)
        fork(tmp_path, dict(reversed(state.items())) if scheduler_first else state)
        assert state["scheduler"].get_last_lr() == pytest.approx(expected[:1])
        assert rates(state, 6) == pytest.approx(expected)


def test_a_longer_schedule_is_an_edit_too(tmp_path):
    def cosine(steps):
        return training(0.01, lambda optimizer, rate: lr_scheduler.CosineAnnealingLR(optimizer, steps))

    save_base(tmp_path, cosine(4))
    with pytest.raises(casckpt.CasckptError, match=rf"T_max=20 \(4 in the checkpoint\).*{BOTH_WAYS_OUT}"):
        restart(tmp_path, cosine(20))
    assert rates(fork(tmp_path, cosine(20)), 6) == pytest.approx(rates(cosine(20), 9)[3:])

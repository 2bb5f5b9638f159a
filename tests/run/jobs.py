"""Training jobs that the tests run in processes of their own, and what befalls them as they wait."""

import hashlib
import os
import random
import signal
import threading

import numpy as np
import pytest

import casckpt
from casckpt._base.clock import clock as system_clock
from tests.helpers.clock import MovableClock


def stopped_clock():
    """Installs a clock that moves only when it is told to."""
    clock = MovableClock().install(pytest.MonkeyPatch())
    clock.set_speed(0)
    return clock


def _at_the_next_wait(act):
    """Calls `act` as soon as the main thread waits for something with a time limit."""
    wait = system_clock.wait

    def interrupted(block, seconds):
        if threading.current_thread() is threading.main_thread():
            system_clock.wait = wait
            act()
        return wait(block, seconds)

    system_clock.wait = interrupted


def press_ctrl_c_at_the_next_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _at_the_next_wait(lambda: os.kill(os.getpid(), signal.SIGINT))


def timeout_of_the_push(clock):
    """Returns a timeout for `wait` or `close` that runs out as they wait for a push, however slow the machine is."""
    _at_the_next_wait(lambda: clock.advance(60))
    return 60


def train_with_numpy(run, until):
    """Resumes, and trains up to that step. Returns a hash of the state, straight after the last save."""
    random.seed(0)
    np.random.seed(0)
    state = {"frozen": np.random.rand(100_000), "w": np.random.rand(10_000).astype("float32")}
    for step in range(run.resume(state) + 1, until + 1):
        state["w"] += 1e-4 * random.random() * np.random.randn(10_000).astype("float32")
        run.save(step, state)
    return hashlib.sha256(state["frozen"].tobytes() + state["w"].tobytes()).hexdigest()


def train_with_torch(until):
    """Resumes, and trains up to that step with a loader whose worker forks during the saves. Returns a hash."""
    import torch

    torch.manual_seed(0)
    data = torch.randn(16, 300)
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Dropout(0.5))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with casckpt.Run("store", keep=casckpt.Keep(last=1), remotes=["remote"], every=1) as run:
        for step in range(run.resume(state) + 1, until + 1):
            for batch in torch.utils.data.DataLoader(data, batch_size=8, shuffle=True, num_workers=1):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            scheduler.step()
            run.save(step, state)
    return hashlib.sha256(model[0].weight.detach().numpy()).hexdigest()

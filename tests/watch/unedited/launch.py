"""Runs a training script as it is, counts its steps, and kills it as a plan says. Call `train` in a fork."""

import contextlib
import io
import os
import random
import runpy
import signal
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.helpers.runs import eventually


def train(script, plan=None, group=None):
    """Returns the script's result and the steps that it made. `group` is the process group of `casckpt run`."""
    steps, save = 0, torch.save
    chance = random.Random(plan and plan["seed"])

    def die():
        if plan["whole_machine"]:
            os.killpg(group, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def after_step(*_):
        nonlocal steps
        steps += 1
        if not plan:
            return
        # Each life gets one checkpoint to the remote. From then on the trainer and the watcher race.
        if steps == 5:
            eventually(Path("pushed").exists)
        if steps > 4:
            time.sleep(chance.uniform(0, 0.4))
        if steps == plan["step"] and not plan["while_writing"]:
            die()

    def save_or_die(value, target, *arguments, **options):
        save(value, target, *arguments, **options)
        if plan and plan["while_writing"] and steps >= 8 and (steps >= 12 or chance.random() < 0.5):
            # Lightning saves into memory, and renames the file into place.
            if isinstance(target, str | os.PathLike):
                os.truncate(target, chance.randrange(os.path.getsize(target)))
            time.sleep(chance.uniform(0, 1))
            die()

    register_optimizer_step_post_hook(after_step)
    torch.save = save_or_die
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).with_name(f"with_{script}.py")), run_name="__main__")
    (result,) = (line for line in output.getvalue().splitlines() if line.startswith("result "))
    return result, steps

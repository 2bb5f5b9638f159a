"""Runs a training script as it is, counts its steps, and kills it as a plan says: launch.py SCRIPT [PLAN]."""

import json
import os
import random
import runpy
import signal
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

script, plan = sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else None
steps, save = 0, torch.save
chance = random.Random(plan and plan["seed"])


def die():
    os.kill(0 if plan["whole_machine"] else os.getpid(), signal.SIGKILL)


def after_step(*_):
    global steps
    steps += 1
    if not plan:
        return
    # Each life gets one checkpoint to the remote. From then on the trainer and the watcher race.
    while steps == 5 and not os.path.exists("pushed"):
        time.sleep(0.05)
    time.sleep(chance.uniform(0, 0.4) * (steps > 4))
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


os.environ["HF_HUB_OFFLINE"] = "1"
register_optimizer_step_post_hook(after_step)
torch.save = save_or_die
runpy.run_path(script, run_name="__main__")
print("steps", steps)

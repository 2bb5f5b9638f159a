"""A trainer, and an evaluator whose scores decide which step the trainer keeps as its best.

python evaluator.py train REMOTE         a folder, s3://..., gs://... or hf://...
python evaluator.py evaluate REMOTE      on any machine, started before or after the trainer
"""

import argparse
import time

import torch

import casckpt

TOTAL = 60

torch.manual_seed(0)
inputs = torch.randn(400, 16)
targets = inputs[:, :1] + torch.randn(400, 1)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))


def loss_on(rows):
    return torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])


def train(remote):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    state = {"model": model, "optimizer": optimizer}
    # A step that the evaluator has taken waits for its score.
    keep = casckpt.Keep(last=3, best="val_loss")
    with casckpt.Run("ckpt", keep=keep, remotes=[remote], every=10) as run:
        for step in range(run.resume(state) + 1, TOTAL + 1):
            loss_on(slice(40)).backward()  # So few rows that it soon overfits.
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.02)  # Stands for a real model's work.
            if run.due(step):
                run.save(step, state)
                print(f"saved step {step}", flush=True)


def evaluate(remote):
    with casckpt.Store(remote, cache="cache") as store:
        for info in store.follow(timeout="10m"):
            try:
                store.load_into({"model": model}, info.ref)
                with torch.no_grad():
                    loss = loss_on(slice(40, None)).item()
                store.set_metrics(info.ref, {"val_loss": loss})
                print(f"scored step {info.step}: {loss:.4f}", flush=True)
            except (casckpt.NotFoundError, casckpt.UnreachableError) as error:
                print(f"skipped step {info.step}: {error}", flush=True)  # It was rotated away, or the remote is down.
            if info.step == TOTAL:
                break


parser = argparse.ArgumentParser()
parser.add_argument("role", choices=["train", "evaluate"])
parser.add_argument("remote")
arguments = parser.parse_args()
(train if arguments.role == "train" else evaluate)(arguments.remote)

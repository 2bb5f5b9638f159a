"""Training across notebook sessions that each have a 20 GB disk and end after 9 hours.

Run it in every session, until it prints "finished":

    python kaggle.py hf://buckets/YOU/checkpoints
"""

import argparse
import os
from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import casckpt

parser = argparse.ArgumentParser()
parser.add_argument("remote")
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--time-limit", default="8.5h", help="what is left of the session when this script starts")
options = parser.parse_args()
config = {"width": 256, "lr": 3e-4, "batch_size": 32, "steps": options.steps}

if "KAGGLE_KERNEL_RUN_TYPE" in os.environ and options.remote.startswith("hf://"):
    from kaggle_secrets import UserSecretsClient

    os.environ["HF_TOKEN"] = UserSecretsClient().get_secret("HF_TOKEN")

# Opened first: the clock starts here, and a bad token shows before any data is loaded.
with casckpt.Run(
    "ckpt",
    keep=casckpt.Keep(last=2, best="val_loss", max_size="12 GB"),
    remotes=[casckpt.Remote(options.remote, every="30m", keep=casckpt.Keep(last=1, best="val_loss"))],
    every="10m",
    time_limit=options.time_limit,
    config=config,
) as run:
    # Your data and model go here.
    torch.manual_seed(0)
    device, width = "cuda" if torch.cuda.is_available() else "cpu", config["width"]
    train, validation = torch.randn(4608, 16).split(4096)
    loader = StatefulDataLoader(train, batch_size=config["batch_size"], shuffle=True)
    layers = [torch.nn.Linear(16, width), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(width, 16)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    def loss_on(x):
        x = x.to(device)
        return torch.nn.functional.mse_loss(model(x), x.sin())

    def batches():
        while True:
            yield from loader

    @torch.no_grad()
    def evaluate():
        model.eval()
        loss = loss_on(validation).item()
        model.train()
        return loss

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    step = start = run.resume(state)
    print(f"starting after step {start}")
    for step, batch in zip(range(start + 1, options.steps + 1), batches(), strict=False):
        loss_on(batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.due(step) or step == options.steps:
            run.save(step, state, metrics={"val_loss": evaluate()})
        if run.should_stop:
            break

# Leaving the block waited for the last push.
if step == options.steps:
    casckpt.Store(options.remote).export("best", Path("model"), only="model", overwrite=True)
    print("finished: the best weights are in model/")
else:
    print(f"stopped at step {step}: run this again in a new session")

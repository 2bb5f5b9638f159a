"""`python -m bench.report_picture` trains a small sweep, and has Chromium draw its report in docs/images/report.png.

It needs Linux, since Chromium runs in a network namespace of its own.
"""

import argparse
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

import casckpt
from bench.harness import scratch

CONTEXT = 8
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))
WINDOWS = TEXT.unfold(0, CONTEXT + 1, 1)
TRAINING, VALIDATION = WINDOWS[:-8000], WINDOWS[-8000::4]


def _loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def _train(name: str, lr: float, last_step: int, start: str = "latest") -> None:
    """A model that predicts the next byte of Python source."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 128), nn.ReLU(), nn.Linear(128, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    keep, remotes = casckpt.Keep(last=2, best="val_loss"), ["backup"] if name == "base" else []
    with casckpt.Run("sweep", name, keep=keep, config={"lr": lr, "context": CONTEXT}, remotes=remotes) as run:
        state = {"model": model, "optimizer": optimizer}
        first = run.resume(state, start, allow_changes="lr", keep_hyperparameters=True) + 1
        for step in range(first, last_step + 1):
            optimizer.zero_grad()
            _loss(model, TRAINING[torch.randint(len(TRAINING), (128,))]).backward()
            optimizer.step()
            if step % 25 == 0:
                with torch.no_grad():
                    metrics = {"val_loss": _loss(model, VALIDATION), "loss": _loss(model, TRAINING[::64])}
                run.save(step, state, metrics=metrics, tags=["warm"] if step == 200 else [])


def main() -> None:
    picture = Path("docs/images/report.png").resolve()
    torch.set_num_threads(1)
    with scratch() as folder:
        os.chdir(folder)
        _train("base", 1e-3, 400)
        for name, lr in (("lr-low", 3e-4), ("lr-mid", 3e-3), ("lr-high", 3e-2)):
            _train(name, lr, 800, "base:warm")
        page = casckpt.Store("sweep").report().html.replace(f"{folder.resolve()}/", "")
        Path("sweep.html").write_text(page, "utf-8")
        options = "--headless --no-sandbox --disable-gpu --hide-scrollbars --virtual-time-budget=4000"
        command = [
            "unshare",
            "--map-root-user",
            "--net",
            "chromium",
            *options.split(),
            f"--user-data-dir={folder}/profile",
        ]
        subprocess.run(
            [*command, "--window-size=1120,660", f"--screenshot={picture}", folder / "sweep.html"], check=True
        )


if __name__ == "__main__":
    main()

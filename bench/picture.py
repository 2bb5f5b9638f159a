"""`python -m bench.picture` trains a small model, and draws what `casckpt ls` prints in docs/ls.svg.

The remote is the tests' loopback stand-in for the Hub.
"""

import io
import os
import subprocess
import sys

from rich.console import Console
from rich.text import Text

import casckpt
from bench.harness import scratch
from bench.workloads import start_scratch
from tests.servers.hub import Hub

REMOTE = "hf://datasets/me/ckpt"


def main() -> None:
    with Hub() as hub, scratch() as folder:
        os.environ.update(hub.environment)
        training = start_scratch()
        state = {"model": training.model, "optimizer": training.optimizer}
        with casckpt.Run(folder) as run:
            for step in range(1, 61):
                loss = training.step()
                if step % 10 == 0:
                    run.save(step, state, metrics={"loss": loss}, tags=["baseline"] * (step == 20))
        casckpt.Store(folder).push(REMOTE, "baseline", "latest")
        command = [sys.executable, "-m", "casckpt", "ls", folder]
        output = subprocess.check_output(command, text=True, env=os.environ | {"FORCE_COLOR": "1"})
    console = Console(record=True, width=76, file=io.StringIO())
    console.print(Text("$ casckpt ls ckpt"), Text.from_ansi(output.rstrip()), sep="\n")
    console.save_svg("docs/ls.svg", title="casckpt")


if __name__ == "__main__":
    main()

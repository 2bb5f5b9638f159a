"""`python -m bench.picture` trains a small model, and draws what `casckpt ls` prints in docs/images/ls.svg.

The remote is the tests' loopback stand-in for the Hub.
"""

import io
import os
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

import casckpt
from bench.harness import scratch
from bench.workloads import start_scratch
from tests.servers.hub import Hub

REMOTE = "hf://datasets/me/ckpt"


def main() -> None:
    with Hub() as hub, scratch() as folder:
        training = start_scratch()
        state = {"model": training.model, "optimizer": training.optimizer}
        with casckpt.Run(folder) as run:
            for step in range(1, 61):
                loss = training.step()
                if step % 10 == 0:
                    run.save(step, state, metrics={"loss": loss}, tags=["baseline"] * (step == 20))
        command, environment = [sys.executable, "-m", "casckpt"], os.environ | hub.environment | {"FORCE_COLOR": "1"}
        subprocess.check_call([*command, "push", folder, REMOTE, "baseline", "latest"], env=environment)
        output = subprocess.check_output([*command, "ls", folder], text=True, env=environment)
    console = Console(record=True, width=76, file=io.StringIO())
    console.print(Text("$ casckpt ls ckpt"), Text.from_ansi(output.rstrip()), sep="\n")
    # Some viewers would drop the spaces between columns.
    picture = console.export_svg(title="casckpt").replace("<svg ", '<svg xml:space="preserve" ', 1)
    Path("docs/images/ls.svg").write_text(picture, "utf-8")


if __name__ == "__main__":
    main()

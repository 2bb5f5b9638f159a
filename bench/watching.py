"""`python -m bench.watching [idle] [room] [growth]`: what `casckpt watch` costs in CPU time, reads and room."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from safetensors.numpy import save_file

import casckpt

FILES, FILE_SIZE, IDLE_SECONDS = 10_000, 10_000, 30
WATCH = [sys.executable, "-m", "casckpt", "watch", "out", "ckpt"]
TELLING_OF_OPENS = """
import sys
from casckpt._cli import main
def tell(event, given):
    if event == "open" and "/out/" in str(given[0]):
        print("opened", given[0], file=sys.stderr)
sys.addaudithook(tell)
main()
"""


def _write_checkpoint(top: Path, step: int, elements: int, best: int | None = None) -> int:
    """Writes a folder as Trainer does, and returns its size."""
    (folder := top / "out" / f"checkpoint-{step}").mkdir(parents=True)
    for seed, name in enumerate(("model", "optimizer")):
        values = np.random.default_rng([step, seed]).standard_normal(elements * (1 + seed), np.float32)
        save_file({name: values}, folder / f"{name}.safetensors")
    state = {"global_step": step, "best_model_checkpoint": best and f"out/checkpoint-{best}"}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return _size(folder)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _cpu_seconds_of(top: Path, *options: str) -> float:
    before = os.times()
    subprocess.run([*WATCH, "--once", *options], cwd=top, check=True, stderr=subprocess.DEVNULL)
    return sum(os.times()[2:4]) - sum(before[2:4])


def idle(top: Path) -> None:
    """Beside files that do not change: the share of a core, and what a new step reads."""
    generator = np.random.default_rng(0)
    for number in range(FILES):
        (folder := top / "out" / "data" / f"class{number % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(generator.bytes(FILE_SIZE))
    _write_checkpoint(top, 1, 100_000)
    _cpu_seconds_of(top)
    with subprocess.Popen(
        [sys.executable, "-c", TELLING_OF_OPENS, *WATCH[3:]], cwd=top, stderr=subprocess.PIPE, text=True
    ) as watcher:
        assert watcher.stderr
        lines, process = iter(watcher.stderr), psutil.Process(watcher.pid)
        _write_checkpoint(top, 2, 100_000)
        next(line for line in lines if line.startswith("Saved"))
        time.sleep(1)
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        share = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS
        size = _write_checkpoint(top, 3, 100_000)
        read, opened = process.io_counters().read_chars, set[str]()
        for line in itertools.takewhile(lambda line: not line.startswith("Saved"), lines):
            opened.update(re.findall("^opened (.*)", line))
        read = process.io_counters().read_chars - read
        watcher.terminate()
    others = sum("checkpoint-3" not in path for path in opened)
    print(f"Beside {FILES:,} files of {FILES * FILE_SIZE / 1e6:.0f} MB: {share:.1%} of a core (target: under 2%).")
    print(f"A new checkpoint of {size / 1e6:.1f} MB opens {len(opened) - others} files of its own and {others} others.")
    print(f"With the store's check for rot, which takes a quarter of it at each step, {read / 1e6:.1f} MB are read.")


def room(top: Path) -> None:
    """Trainer's checkpoints under `--keep-last 2`: by which step it rates best when it writes each."""
    cases = {"no best": [None] * 4, "the first is best": [1] * 4, "the last takes over from it": [1, 1, 1, 4]}
    for name, bests in cases.items():
        for step, best in enumerate(bests, 1):
            size = _write_checkpoint(top / name, step, 500_000, best)
            _cpu_seconds_of(top / name, "--keep-last", "2")
        steps = [info.step for info in casckpt.Store(top / name / "ckpt").ls()]
        print(f"Room, {name}: {_size(top / name / 'ckpt'):,} bytes for steps {steps}, of {size:,} plain bytes each.")


def growth(top: Path) -> None:
    """`--once --delete-originals` on ever more checkpoints."""
    for count in (100, 300, 1000):
        for step in range(1, count + 1):
            _write_checkpoint(top / str(count), step, 1000)
        seconds = _cpu_seconds_of(top / str(count), "--delete-originals")
        left, steps = len(os.listdir(top / str(count) / "out")), len(casckpt.Store(top / str(count) / "ckpt").ls())
        print(f"{count:,} checkpoints: {seconds:.1f} s of CPU, {seconds / count * 1e3:.0f} ms each; {steps=}, {left=}.")


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {part.__name__: part for part in (idle, room, growth)}
    for name in sys.argv[1:] or parts:
        with TemporaryDirectory() as top:
            parts[name](Path(top))


if __name__ == "__main__":
    main()

"""Checkpoints as files: their cost beside the API's, the memory that a large folder takes, and `ls`."""

import filecmp
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

import casckpt
from bench.harness import MIB, Options, Results, files_in, folder_bytes, log, scratch, seconds
from bench.tables import Target, megabytes, spread, targets_table
from bench.workloads import ADAMW_FP32, MOMENTS, State

LARGE_FOLDER = 10**10
LISTED_STEPS = 100
LISTINGS = 9

# Read in the command's own process: `wait4` would report the peak of the large process that it forked from.
_REPORTING_PEAK = """
import atexit, pathlib
from casckpt._cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def _output(*args: object) -> str:
    return subprocess.run([sys.executable, *map(str, args)], stdout=subprocess.PIPE, text=True, check=True).stdout


def _peak_bytes(*args: object) -> int:
    return int(_output("-c", _REPORTING_PEAK, *args).split()[-1]) * 1024


def _optimizer(state: State, step: int) -> dict[str, object]:
    """Laid out as AdamW's state dict."""
    slots = [
        {"step": torch.tensor(float(step)), **{moment: state[moment][name] for moment in MOMENTS}}
        for name in state["model"]
    ]
    return {"state": dict(enumerate(slots)), "param_groups": [{"lr": 2e-5, "params": list(range(len(slots)))}]}


def _write(state: State, step: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(state["model"], folder / "model.safetensors")
    torch.save(_optimizer(state, step), folder / "optimizer.pt")
    return folder


def _cost(options: Options) -> Results:
    workload = options.sized(ADAMW_FP32)
    steps = workload.steps[:3] if options.quick else workload.steps
    state = workload.load(steps[0])
    with scratch() as folder:
        with casckpt.Run(folder / "api", background=False) as run:
            for step in steps:
                workload.advance(state, step)
                run.save(step, {"model": state["model"], "optimizer": _optimizer(state, step)})
                casckpt.Store(folder / "files").save(_write(state, step, folder / "checkpoint"), step)
        return {"steps": len(steps), **{way: folder_bytes(folder / way) for way in ("api", "files")}}


def _large_folder(options: Options) -> Results:
    """Copies of the reference state, each scaled so that no chunk repeats. Needs about 30 GB of disk."""
    workload = options.sized(ADAMW_FP32)
    state = workload.load(workload.steps[0])
    with scratch() as folder:
        source, store, out = folder / "source", folder / "store", folder / "out"
        copies = 0
        while folder_bytes(source) < LARGE_FOLDER / (64 if options.quick else 1):
            copies += 1
            for tensor in (tensor for part in state.values() for tensor in part.values()):
                tensor.mul_(1.001)
            _write(state, 0, source / f"part-{copies}")
        os.sync()
        peaks = {"save": _peak_bytes("save", store, source, "--step", 0)}
        peaks["restore"] = _peak_bytes("restore", store, 0, out)
        for path in files_in(source):
            if not filecmp.cmp(path, out / path.relative_to(source), shallow=False):
                raise ValueError(f"{path.name} came back changed")
        return {"size": folder_bytes(source), "peaks": peaks}


def _listing() -> list[float]:
    with scratch() as folder:
        store = casckpt.Store(folder / "store")
        for step in range(LISTED_STEPS):
            save_file({f"layer{n}": torch.randn(256) for n in range(200)}, folder / "model.safetensors")
            store.save(folder / "model.safetensors", step, metrics={"loss": 1 / (step + 1), "lr": 2e-5})
        return [seconds(_output, "-m", "casckpt", "ls", folder / "store") for _ in range(LISTINGS)]


def measure(options: Options) -> Results:
    log("files: ls")
    listing = _listing()
    log("files: the reference run, both ways")
    cost = _cost(options)
    log("files: a large folder")
    return {"ls": listing, "cost": cost, "large": _large_folder(options)}


def report(results: Results) -> Iterator[str]:
    cost, large = results["cost"], results["large"]
    targets = [
        Target(f"files over the API, {cost['steps']} saves", 100 * (cost["files"] / cost["api"] - 1), 2, "%"),
        *(
            Target(f"peak memory, {verb} of {megabytes(large['size'])}", peak / MIB, 512, " MiB", "under")
            for verb, peak in large["peaks"].items()
        ),
        Target(f"`casckpt ls`, {LISTED_STEPS} steps", median(results["ls"]), 0.4, " s", "under"),
    ]
    note = (
        f"adamw-fp32 took {megabytes(cost['files'])} as model.safetensors and optimizer.pt, and "
        f"{megabytes(cost['api'])} through the API. `ls`, with Python's start: {spread(results['ls'])} s."
    )
    yield targets_table("Checkpoints as files", targets, note)

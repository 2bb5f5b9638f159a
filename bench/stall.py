"""How long a save keeps an accelerator from training, beside a bare copy of the same tensors to the host.

It runs on CUDA or MPS. With neither it runs on the CPU, which shows only that the part works.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import casckpt
from bench.harness import MIB, Options, Results, isolated, log, require_same, scratch, seconds
from bench.tables import ratio, spread, table

# As in a transformer, most of the bytes are in a few matrices, and most of the tensors are small.
_BLOCK = [(4096, 1024), (1024, 1024), (1024, 1024), *[(1024,)] * 5]
_BLOCKS, _QUICK_BLOCKS = 80, 2
_FLOOR = "Bare copy to the host (pinned on CUDA)"


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


def _stalls(options: Options) -> Results:
    device = _device()
    synchronize = torch.get_device_module(device).synchronize
    shapes = _BLOCK * (_QUICK_BLOCKS if options.quick else _BLOCKS)
    state = {str(number): torch.randn(shape, device=device) for number, shape in enumerate(shapes)}
    host = {key: torch.zeros(each.shape, pin_memory=device.type == "cuda") for key, each in state.items()}
    stalls: dict[str, list[float]] = {}

    def timed(label: str, save: Callable[[], Any]) -> None:
        for tensor in state.values():
            tensor.mul_(1.001)
        synchronize()
        stalls.setdefault(label, []).append(seconds(lambda: (save(), synchronize())))

    def copy() -> None:
        for key, tensor in state.items():
            host[key].copy_(tensor, non_blocking=True)

    for sample in range(options.samples):
        log(f"stall: round {sample + 1}")
        with scratch() as folder:
            with casckpt.Run(folder / "staged") as run:
                run.resume(state)
                for step, label in enumerate(["casckpt, first save (pins on CUDA)", "casckpt, later saves"], 1):
                    run.wait()
                    timed(label, partial(run.save, step, state))
                require_same({"": {key: tensor.cpu() for key, tensor in state.items()}}, {"": run.load()})
            with casckpt.Run(folder / "streamed", background=False) as run:
                timed("casckpt, background=False", partial(run.save, 1, state))
            timed("torch.save, without fsync", partial(torch.save, state, folder / "state.pt"))
            timed(_FLOOR, copy)
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper()
    return {"device": name, "bytes": sum(tensor.nbytes for tensor in state.values()), "stalls": stalls}


def measure(options: Options) -> Results:
    return isolated(_stalls, options)


def report(results: Results) -> Iterator[str]:
    stalls = results["stalls"]
    rows = [[label, spread(times), f"{ratio(times, stalls[_FLOOR]):.2f}x"] for label, times in stalls.items()]
    title = f"Training stalled by saving {results['bytes'] / MIB:,.0f} MiB from {results['device']}"
    yield table(title, ["Save", "Seconds", "Against the bare copy"], rows)

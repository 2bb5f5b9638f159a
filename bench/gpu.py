"""How long a save keeps an accelerator from training, and how long a resume takes, beside torch.save and DCP.

`python -m bench.gpu` is `make gpu`: the tests on CUDA, and then this measurement. It needs no network.
`python -m bench gpu` only measures, on CUDA or MPS. With neither it uses the CPU, which shows only that it works.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import casckpt
from bench.harness import MIB, Options, Results, log, scratch, seconds, warm
from bench.tables import ratio, spread, table

# As in a transformer, most of the bytes are in a few matrices, and most of the tensors are small.
_BLOCK = [(4096, 1024), (1024, 1024), (1024, 1024), *[(1024,)] * 5]
_BLOCKS, _QUICK_BLOCKS = 80, 1
_FLOOR = "Bare copy (pinned on CUDA)"
_SECONDS_FOR_TESTS = 360
Tensors = dict[str, torch.Tensor]

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class Measurement:
    def __init__(self, device: torch.device, blocks: int) -> None:
        self._device, self._synchronize = device, torch.get_device_module(device).synchronize
        self.state = {str(number): torch.randn(shape, device=device) for number, shape in enumerate(_BLOCK * blocks)}
        self.stalls: dict[str, list[float]] = {}
        self.resumes: dict[str, list[float]] = {}

    def _time(self, work: Callable[[], Any]) -> float:
        self._synchronize()
        return seconds(lambda: (work(), self._synchronize()))

    def _save(self, label: str, save: Callable[[], Any]) -> None:
        for tensor in self.state.values():
            tensor.normal_()
        self.stalls.setdefault(label, []).append(self._time(save))

    def _resume(self, label: str, folder: Path, resume: Callable[[Tensors], Any]) -> None:
        live = {key: torch.zeros_like(tensor) for key, tensor in self.state.items()}
        places = dict(live)
        warm(folder)
        self.resumes.setdefault(label, []).append(self._time(partial(resume, live)))
        if not all(torch.equal(places[key], tensor) for key, tensor in self.state.items()):
            raise ValueError(f"{label} resumed unlike what was saved")

    def casckpt(self, folder: Path) -> None:
        with casckpt.Run(folder / "streamed", background=False) as run:
            self._save("casckpt, background=False", partial(run.save, 1, self.state))
        with casckpt.Run(folder / "staged", keep=casckpt.Keep(last=1)) as run:
            run.resume(self.state)
            for step, label in enumerate(["casckpt, first save (pins on CUDA)", "casckpt"], 1):
                run.wait()
                self._save(label, partial(run.save, step, self.state))
        with casckpt.Run(folder / "staged") as run:
            self._resume("casckpt", folder / "staged", run.resume)

    def torch_save(self, folder: Path) -> None:
        self._save("torch.save, without fsync", partial(torch.save, self.state, folder / "state.pt"))
        self._resume(
            "torch.load",
            folder,
            lambda live: _copy(torch.load(folder / "state.pt", mmap=True, map_location="cpu"), live),
        )

    def dcp(self, folder: Path) -> None:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions  # Older torch lacks them.

        is_cuda, futures = self._device.type == "cuda", []
        # Like casckpt's, its `save` returns once the state may change.
        options = StagingOptions(
            is_cuda, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=is_cuda
        )
        stager = DefaultStager(options)

        def save(step: int) -> None:
            writer = dcp.FileSystemWriter(folder / str(step), thread_count=4)
            futures.append(dcp.async_save(self.state, storage_writer=writer, async_stager=stager, no_dist=True))

        for step, label in enumerate(["DCP async_save, first save", "DCP async_save, reused staging"], 1):
            self._save(label, partial(save, step))
            futures.pop().result()
        stager.close()
        self._resume("DCP load", folder, partial(dcp.load, checkpoint_id=folder / "2", no_dist=True))

    def bare_copy(self, folder: Path) -> None:
        is_cuda = self._device.type == "cuda"
        host = {key: torch.zeros(tensor.shape, pin_memory=is_cuda) for key, tensor in self.state.items()}
        self._save(_FLOOR, partial(_copy, self.state, host))
        self._resume(_FLOOR, folder, partial(_copy, host))


def _copy(source: Tensors, target: Tensors) -> None:
    for key, tensor in source.items():
        target[key].copy_(tensor, non_blocking=True)


def measure(options: Options) -> Results:
    device = torch.device(
        "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    )
    each = Measurement(device, _QUICK_BLOCKS if options.quick else _BLOCKS)
    for sample in range(options.samples):
        log(f"gpu: round {sample + 1}")
        for tool in (each.casckpt, each.torch_save, each.dcp, each.bare_copy):
            with scratch() as folder:
                tool(folder)
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper()
    size = sum(tensor.nbytes for tensor in each.state.values())
    return {"device": name, "bytes": size, "stalls": each.stalls, "resumes": each.resumes}


def report(results: Results) -> Iterator[str]:
    what = f"{results['bytes'] / MIB:,.0f} MiB on {results['device']}"
    for title, times in (("Training stalled by saving", results["stalls"]), ("Resuming", results["resumes"])):
        rows = [[label, spread(own), f"{ratio(own, times[_FLOOR]):.2f}x"] for label, own in times.items()]
        yield table(f"{title} {what}", ["Tool", "Seconds", "Over the bare copy"], rows)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            f"make gpu needs a CUDA GPU, and torch {torch.__version__} finds none. Check `nvidia-smi`, and that "
            "this is a CUDA build of torch. To try the measurement on the CPU, run `python -m bench gpu --quick`."
        )
    tests = [sys.executable, "-m", "pytest", "-q", "-rs", "tests/state/test_real_devices.py"]
    try:
        failure = (
            subprocess.run(tests, timeout=_SECONDS_FOR_TESTS).returncode and "The tests on CUDA failed; see above."
        )
    except subprocess.TimeoutExpired:
        failure = f"The tests on CUDA did not end within {_SECONDS_FOR_TESTS} seconds."
    print(*report(measure(Options())), sep="\n\n")  # The figures are worth having even then.
    sys.exit(failure)


if __name__ == "__main__":
    main()

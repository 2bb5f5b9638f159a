"""A save and its push to a folder, of a state that is nothing but many small tensors."""

import gc
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch

import casckpt
from bench.harness import MemoryGauge, Options, Results, isolated, log, require_same, scratch, seconds
from bench.tables import Target, number, spread, table, targets_table

_TENSORS, _ELEMENTS = 50_000, 256
_MOST_SECONDS, _MOST_MB = 8, 400
_SAVES: dict[str, Callable[[torch.Tensor], object]] = {
    "The first save": torch.Tensor.normal_,
    "The second, with new random values": torch.Tensor.normal_,
    "The third, with every value moved a little": lambda tensor: tensor.add_(torch.randn_like(tensor), alpha=1e-4),
}
_MEASURES = ("stall (s)", "save and push (s)", "CPU (s)", "extra memory (MB)")


def _saves(count: int) -> list[dict[str, float]]:
    """The memory is the process's peak so far, above where it stood with the state built."""
    rows = torch.randn(count, _ELEMENTS, generator=torch.Generator().manual_seed(0))
    state = {"model": {f"layer{index}": row.clone() for index, row in enumerate(rows)}}
    gc.collect()
    gauge, results = MemoryGauge(), []
    with scratch() as folder:
        with casckpt.Run(folder / "local", remotes=[str(folder / "remote")]) as run:
            for step, change in enumerate(_SAVES.values(), 1):
                for tensor in state["model"].values():
                    change(tensor)
                start = time.process_time()
                stall = seconds(run.save, step, state)
                figures = stall, stall + seconds(run.wait), time.process_time() - start, gauge.extra() / 1e6
                results.append(dict(zip(_MEASURES, figures, strict=True)))
        require_same(state, casckpt.Store(folder / "remote").load())
    return results


def measure(options: Options) -> Results:
    samples = []
    for sample in range(options.samples):
        log(f"small_tensors: round {sample + 1}")
        samples.append(isolated(_saves, _TENSORS // 100 if options.quick else _TENSORS))
    return {
        save: {key: [sample[index][key] for sample in samples] for key in _MEASURES}
        for index, save in enumerate(_SAVES)
    }


def report(results: Results) -> Iterator[str]:
    rows = [[save, *(spread(figures[key]) for key in _MEASURES)] for save, figures in results.items()]
    yield table(f"{number(_TENSORS)} tensors of 1 KiB", ["Save", *_MEASURES], rows)
    targets = []
    for save, figures in results.items():
        targets.append(Target(f"{save}: time", median(figures["save and push (s)"]), _MOST_SECONDS, " s"))
        targets.append(Target(f"{save}: memory", median(figures["extra memory (MB)"]), _MOST_MB, " MB"))
    yield targets_table("Many small tensors", targets)

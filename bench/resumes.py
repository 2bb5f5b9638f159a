"""How far resuming from compact checkpoints moves the validation loss, beside how far another seed moves it.

Each seed trains on from a recorded state three times: exactly, after one resume, and with a resume before every leg.
A seed picks the batches and the dropout, so the exact runs are each other's "another seed".
Finished runs are kept in the cache, and an interrupted measurement goes on from them.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import torch

import casckpt
from bench.harness import Options, Results, chosen, log, scratch
from bench.tables import Target, number, table, targets_table
from bench.workloads import ADAMW_FP32, CACHE, MOMENTS, SCRATCH_FP32, Workload

SEEDS, LEGS, LEG = (1, 2, 3), 10, 20
RESUMED = {"once": "one resume", "often": f"{LEGS} resumes"}
LIMIT = 0.1


@dataclass(frozen=True)
class Setup:
    title: str
    workload: Workload
    start: int
    batch_shape: tuple[int, int]
    """Smaller than the recording's, as each setup takes 1,740 steps."""
    held_out_rows: int


SETUPS = (
    Setup("fine-tune", ADAMW_FP32, 60, (1, 32), 12),
    Setup("from scratch", SCRATCH_FP32, 110, (1, 64), 16),
)


class Experiment:
    def __init__(self, setup: Setup, leg: int) -> None:
        self._setup, self._leg = setup, leg
        self._training = setup.workload.recording.start()
        self._held_out = self._training.held_out_batch(setup.held_out_rows, setup.batch_shape[1])

    def exact(self, seed: int) -> Results:
        self._restart(seed)
        return {"exact": [self._train_leg() for _ in range(LEGS)]}

    def resumed(self, seed: int) -> Results:
        """The two runs are the same until the second resume, so they share their first leg."""
        self._restart(seed)
        with scratch() as folder:
            with casckpt.Run(folder, precision="compact", keep=casckpt.Keep(last=1), background=False) as run:
                run.save(self._setup.start, self._state())
                step = self._resume(run)
                first = self._train_leg()
                run.save(step + self._leg, self._state())
                once = [first, *(self._train_leg() for _ in range(LEGS - 1))]
                often = [first]
                while len(often) < LEGS:
                    step = self._resume(run)
                    often.append(self._train_leg())
                    if len(often) < LEGS:
                        run.save(step + self._leg, self._state())
            return {"once": once, "often": often}

    def _state(self) -> dict[str, object]:
        training = self._training
        return {"model": training.model, "optimizer": training.optimizer, "sampler": training.sampler}

    def _restart(self, seed: int) -> None:
        training, setup = self._training, self._setup
        training.go_on_from(setup.workload.load(setup.start), setup.start, fused=True)
        torch.manual_seed(seed)
        training.sampler.manual_seed(seed)

    def _resume(self, run: casckpt.Run) -> int:
        """Into a new optimizer, so that the moments can have come only from the store."""
        self._training.reset_optimizer(fused=True)
        step = run.resume(self._state())
        for weight in self._training.model.parameters():
            state = self._training.optimizer.state[weight]
            if state["step"] != step or any(state[moment].view(torch.int16)[..., ::2].any() for moment in MOMENTS):
                raise ValueError("the optimizer did not resume from a compact checkpoint")
        return step

    def _train_leg(self) -> float:
        """Returns the validation loss after it."""
        model = self._training.model
        for _ in range(self._leg):
            self._training.step(self._setup.batch_shape)
        with torch.no_grad():
            loss = model.eval()(input_ids=self._held_out, labels=self._held_out).loss.item()
        model.train()
        log(f"resumes: {self._setup.title}, validation loss {loss:.5f}")
        return loss


def _runs(setup: Setup, leg: int) -> list[Results]:
    """For each seed, the validation losses of its three runs."""
    path = CACHE / "resumes" / f"{setup.workload.name}-{leg}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = json.loads(path.read_text()) if path.exists() else [{} for _ in SEEDS]
    experiment = None
    for seed, done in zip(SEEDS, runs, strict=True):
        for name, train in (("exact", Experiment.exact), ("often", Experiment.resumed)):
            if name not in done:
                log(f"resumes: {setup.title}, seed {seed}, {train.__name__}")
                experiment = experiment or Experiment(setup, leg)
                done |= train(experiment, seed)
                path.with_suffix(".partial").write_text(json.dumps(runs))
                path.with_suffix(".partial").replace(path)
    return runs


def measure(options: Options) -> Results:
    leg, threads = 1 if options.quick else LEG, torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {
            setup.title: {
                "steps": [setup.start + leg * number for number in range(1, LEGS + 1)],
                "runs": _runs(setup, leg),
            }
            for setup in SETUPS
            if chosen(setup.workload.name, options.workloads)
        }
    finally:
        torch.set_num_threads(threads)


def changes(runs: list[Results]) -> dict[str, list[list[float]]]:
    """Differences in loss at each point: from the same seed's exact run, or between two exact runs."""
    pairs = {label: [(run[name], run["exact"]) for run in runs] for name, label in RESUMED.items()}
    pairs["another seed"] = list(combinations((run["exact"] for run in runs), 2))
    return {
        label: [[one - other for one, other in zip(*pair, strict=True)] for pair in compared]
        for label, compared in pairs.items()
    }


def _root_mean_square(values: Iterable[float]) -> float:
    return math.sqrt(fmean(value * value for value in values))


def report(results: Results) -> Iterator[str]:
    rows, targets = [], []
    for title, result in results.items():
        found = {label: [change for run in runs for change in run] for label, runs in changes(result["runs"]).items()}
        for label, values in found.items():
            figures = _root_mean_square(values), max(map(abs, values)), fmean(values)
            rows.append([title, label, *map(number, figures)])
        for label in RESUMED.values():
            figure = _root_mean_square(found[label]) / _root_mean_square(found["another seed"])
            targets.append(Target(f"{title}: {label}", figure, LIMIT, relation="under"))
    yield table("Change in validation loss", ["Run", "After", "Root mean square", "Largest", "Mean"], rows)
    yield targets_table("Root mean square change, over that from another seed", targets)

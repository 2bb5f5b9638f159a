"""Small training jobs made from catalogues that others maintain, and the check that each resumes exactly.

A job is run three times: unbroken, resumed twice through its framework's own files, and resumed twice through casckpt.
"""

import importlib
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import casckpt

CATALOGUES = {
    "optim_db": ("torch_jobs", "optim_db"),
    "module_db": ("torch_jobs", "module_db"),
    "schedulers": ("torch_jobs", "schedulers"),
    "pytorch_optimizer": ("torch_jobs", "pytorch_optimizer"),
    "optax": ("optax_jobs", "optimizers"),
}
# Long enough to pass the periodic updates of Lookahead and its kin, both before and after a resume.
LEGS = (range(1, 5), range(5, 9), range(9, 14))


class Job(Protocol):
    state: dict[str, Any]

    def step(self, number: int) -> bytes:
        """Trains for one step, and returns every bit of its results."""

    def save_own_files(self) -> Any: ...

    def load_own_files(self, saved: Any) -> None: ...


@dataclass(frozen=True)
class Case:
    name: str
    start: Callable[[int], Job]
    """Builds the job, given how many times it has been restarted."""


@dataclass(frozen=True)
class Outcome:
    """Each field after the name says what went wrong, or is empty."""

    name: str
    unbroken: str = ""
    own_files: str = ""
    casckpt: str = ""

    @property
    def is_failure(self) -> bool:
        return bool(self.casckpt) and not self.own_files


def outcomes(catalogue: str, stride: int = 1, containing: str = "") -> Iterator[Outcome]:
    """Of every `stride`-th case whose name has `containing` in it."""
    module, function = CATALOGUES[catalogue]
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        warnings.simplefilter("ignore")  # The catalogues' own are many.
        warnings.simplefilter("default", casckpt.CasckptWarning)
        cases = getattr(importlib.import_module(f"{__name__}.{module}"), function)()
        for number, case in enumerate([case for case in cases if containing in case.name][::stride]):
            yield _try(case, f"{scratch}/{number}")


def _try(case: Case, folder: str) -> Outcome:
    try:
        job = _start(case, 0)
        expected = [job.step(number) for leg in LEGS for number in leg]
    except Exception as error:
        return Outcome(case.name, unbroken=_described(error))
    return Outcome(
        case.name,
        own_files=_difference(_through_own_files(case), expected),
        casckpt=_difference(_through_casckpt(case, folder), expected),
    )


def _start(case: Case, restarts: int) -> Job:
    random.seed(0)
    np.random.seed(0)
    return case.start(restarts)


def _through_own_files(case: Case) -> Iterator[bytes]:
    saved = None
    for restarts, leg in enumerate(LEGS):
        job = _start(case, restarts)
        if saved:
            job.load_own_files(saved[0])
            random.setstate(saved[1])
            np.random.set_state(saved[2])
        yield from map(job.step, leg)
        saved = job.save_own_files(), random.getstate(), np.random.get_state()


def _through_casckpt(case: Case, folder: str) -> Iterator[bytes]:
    for restarts, leg in enumerate(LEGS):
        job = _start(case, restarts)
        with casckpt.Run(folder, threads=1) as run:
            # By number, as `latest` is refused with NaN, which torch's fused bf16 SGD may read from beyond a buffer.
            start = run.resume(job.state, LEGS[restarts - 1][-1] if restarts else "latest")
            yield from map(job.step, range(start + 1, leg.stop))
            if leg is not LEGS[-1]:
                run.save(leg[-1], job.state)


def _difference(steps: Iterator[bytes], expected: list[bytes]) -> str:
    try:
        pairs = list(zip(steps, expected, strict=True))
    except Exception as error:
        return _described(error)
    return next((f"differs from step {number} on" for number, (a, b) in enumerate(pairs, 1) if a != b), "")


def _described(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]

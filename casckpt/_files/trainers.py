"""What a checkpoint that another program wrote says of itself."""

import os
import re
from dataclasses import dataclass, field

from casckpt._base.errors import UsageError
from casckpt._files import naming
from casckpt._files.formats import Folder
from casckpt._files.paths import PathLike, absolute
from casckpt._files.walk import reading
from casckpt._format.contents import Tensor, Tree, bare

TRAINER_STATE, TRAINER_ARGUMENTS = "trainer_state.json", "training_args.bin"
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "iter")
_METRIC_KEYS = re.compile(r"loss$|^(val|eval)_|(^|_)acc(uracy)?1?$")
_METRIC_IN_NAME = re.compile(r"([A-Za-z]\w*)=(-?[0-9]+\.[0-9]+)")


@dataclass
class Facts:
    step: int | None = None
    """From its name or its contents, whichever tells more. It may count epochs."""
    metrics: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    """The name of the checkpoint that its trainer rated best when it wrote this one."""
    is_self_contained: bool = False
    """A single file with the optimizer in it, which needs no other."""


def facts_of(path: str) -> Facts:
    """Reads a checkpoint's step and metrics from its name and its contents. Raises `OSError`."""
    name = os.path.basename(path.rstrip(os.sep))
    if os.path.isdir(path):
        state = os.path.join(path, TRAINER_STATE)
        facts = _trainers_facts(_folder_of(state).json(state)) if os.path.isfile(state) else Facts()
        return Facts(_first(naming.number_in(name), facts.step), facts.metrics, facts.best)
    tree = bare(_folder_of(path).parse(path).tree)
    entries = tree if isinstance(tree, dict) else {}
    step = _first(naming.step_in(name), *map(entries.get, _STEP_KEYS), naming.number_in(name), entries.get("epoch"))
    has_optimizer = any(str(key).startswith("optim") and type(value) is not Tensor for key, value in entries.items())
    facts = Facts(step, is_self_contained=name.endswith(".ckpt") or has_optimizer)
    facts.metrics = _numbers({key: value for key, value in entries.items() if _METRIC_KEYS.search(str(key))})
    facts.metrics |= {key: float(value) for key, value in _METRIC_IN_NAME.findall(name)}
    facts.best = _lightnings_best(entries.get("callbacks"))
    return facts


def step_of(path: PathLike) -> int:
    with reading(full := absolute(path)):
        step = facts_of(os.path.normpath(full)).step
    if step is None:
        raise UsageError(f"neither the name of {os.fspath(path)!r} nor its contents tell its step; give it (--step N)")
    return step


def _folder_of(path: str) -> Folder:
    return Folder({path: os.path.getsize(path)}, lambda name: open(name, "rb"))


def _first(*candidates: object) -> int | None:
    return next((number for number in candidates if type(number) is int and 0 <= number < 1 << 63), None)


def _numbers(entries: object) -> dict[str, float]:
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {str(key): value for key, value in pairs if type(value) is float or _first(value) is not None}


def _base_name(path: object) -> str | None:
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1] if path and isinstance(path, str) else None


def _trainers_facts(state: dict[str, object]) -> Facts:
    facts = Facts(_first(state.get("global_step")), best=_base_name(state.get("best_model_checkpoint")))
    log = state.get("log_history")
    for entry in map(_numbers, log if isinstance(log, list) else ()):
        if entry.pop("step", None) == facts.step:
            facts.metrics |= entry
    return facts


def _lightnings_best(callbacks: Tree) -> str | None:
    states = bare(callbacks)
    for state in map(bare, states.values() if isinstance(states, dict) else ()):
        if isinstance(state, dict) and state.get("monitor"):
            return _base_name(state.get("best_model_path"))
    return None

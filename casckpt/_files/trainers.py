"""What a checkpoint that another program wrote says of itself."""

import os
import re
from dataclasses import dataclass, field

from casckpt._base.errors import UsageError, warn
from casckpt._files import naming
from casckpt._files.formats import Folder, json
from casckpt._files.paths import PathLike, absolute
from casckpt._files.walk import reading
from casckpt._format.contents import Tree, bare

TRAINER_STATE, TRAINER_ARGUMENTS = "trainer_state.json", "training_args.bin"
_ORBAX_METADATA = "_CHECKPOINT_METADATA"
_LARGEST_STATE = 1 << 30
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
    is_told: bool = False
    """Whether its contents bear that number out. One from the name alone may be a shard's, or a seed."""


def facts_of(path: str) -> Facts:
    """Reads a checkpoint's step and metrics from its name and its contents. Raises `OSError`."""
    name = os.path.basename(path.rstrip(os.sep))
    if os.path.isdir(path):
        facts = _trainers_facts(_trainer_state(os.path.join(path, TRAINER_STATE)))
        is_orbax = name.isdigit() and os.path.exists(os.path.join(path, _ORBAX_METADATA))
        facts.is_told = is_orbax or (facts.step is not None and naming.number_in(name) in (None, facts.step))
        facts.step = _first(naming.number_in(name), facts.step)
    else:
        tree = bare(_folder_of(path).parse(path).tree)
        entries = tree if isinstance(tree, dict) else {}
        told = _first(*map(entries.get, _STEP_KEYS))
        facts = Facts(_first(naming.step_in(name), told, naming.number_in(name), entries.get("epoch")))
        facts.is_told = told is not None or (facts.step is not None and facts.step == _first(entries.get("epoch")))
        facts.metrics = _numbers({key: value for key, value in entries.items() if _METRIC_KEYS.search(str(key))})
        facts.best = _lightnings_best(entries.get("callbacks"))
    facts.metrics |= {key: float(value) for key, value in _METRIC_IN_NAME.findall(name)}
    return facts


def _trainer_state(path: str) -> dict[str, object]:
    if not os.path.isfile(path):
        return {}
    with open(path, "rb") as file:
        data = file.read(_LARGEST_STATE)
    try:
        return json.parse_object(data)
    except ValueError as error:
        if not json.ends_early(data):  # It is being written, or it is reported as cut short.
            warn(f"the metrics in {path!r} cannot be read, so its step cannot be kept as the best: {error}")
        return {}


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

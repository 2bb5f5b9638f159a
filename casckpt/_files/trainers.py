"""Reads the step, the metrics and the best checkpoint from what another program wrote."""

import os
import re
from dataclasses import dataclass, field

from casckpt._base.errors import UsageError
from casckpt._files import naming
from casckpt._files.formats import FolderParser, json
from casckpt._files.paths import PathLike, absolute
from casckpt._files.walk import reading
from casckpt._format.contents import Tree, entries_of

TRAINER_STATE, TRAINER_ARGUMENTS = "trainer_state.json", "training_args.bin"
_ORBAX_METADATA = "_CHECKPOINT_METADATA"
_LARGEST_STATE = 1 << 30
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "iter")
_METRIC_KEYS = re.compile(r"loss$|^(val|eval)_|(^|_)acc(uracy)?1?$")
_BEST_IN_STATE = re.compile(rb'"best_model_checkpoint"\s*:\s*"([^"]+)"')
_METRIC_IN_NAME = re.compile(r"([A-Za-z]\w*)=(-?[0-9]+\.[0-9]+)")


@dataclass
class CheckpointFacts:
    """What a trainer's file or folder says of itself."""

    step: int | None = None
    """From its name or its contents, whichever tells more. It may count epochs."""
    metrics: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    """The name of the checkpoint that its trainer rated best when it wrote this one."""
    is_confirmed: bool = False
    """Whether its contents bear the step out. A number from the name alone may be a shard's, or a seed."""
    problem: str = ""
    """Why its metrics cannot be read, if so."""


def facts_of(path: str) -> CheckpointFacts:
    """Reads a checkpoint's step and metrics from its name and its contents. Raises `OSError`."""
    name = os.path.basename(path.rstrip(os.sep))
    if os.path.isdir(path):
        facts = _read_trainer_state(os.path.join(path, TRAINER_STATE))
        is_orbax = name.isdigit() and os.path.exists(os.path.join(path, _ORBAX_METADATA))
        facts.is_confirmed = is_orbax or (facts.step is not None and naming.number_in(name) in (None, facts.step))
        facts.step = _first(naming.number_in(name), facts.step)
    else:
        parser = FolderParser({path: os.path.getsize(path)}, lambda name: open(name, "rb"))  # noqa: SIM115
        entries = entries_of(parser.parse(path).tree)
        inside, epoch = _first(*map(entries.get, _STEP_KEYS)), _first(entries.get("epoch"))
        facts = CheckpointFacts(_first(naming.step_in(name), inside, naming.number_in(name), epoch))
        facts.is_confirmed = inside is not None or (epoch is not None and facts.step == epoch)
        facts.metrics = _numbers({key: value for key, value in entries.items() if _METRIC_KEYS.search(str(key))})
        facts.best = _best_of_lightning(entries.get("callbacks"))
    facts.metrics |= {key: float(value) for key, value in _METRIC_IN_NAME.findall(name)}
    return facts


def step_of(path: PathLike) -> int:
    """Returns the step that a checkpoint states, or raises."""
    with reading(full := absolute(path)):
        facts = facts_of(os.path.normpath(full))
    if facts.step is None:
        cause = facts.problem or f"neither the name of {os.fspath(path)!r} nor its contents tell its step"
        raise UsageError(f"{cause}; give the step (--step N)")
    return facts.step


def _first(*candidates: object) -> int | None:
    """Returns the first of them that can be a step."""
    return next((number for number in candidates if type(number) is int and 0 <= number < 1 << 63), None)


def _numbers(entries: object) -> dict[str, float]:
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {str(key): value for key, value in pairs if type(value) is float or _first(value) is not None}


def _base_name(path: object) -> str | None:
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1] if path and isinstance(path, str) else None


def _read_trainer_state(path: str) -> CheckpointFacts:
    if not os.path.isfile(path):
        return CheckpointFacts()
    with open(path, "rb") as file:
        data = file.read(_LARGEST_STATE)
    try:
        state = json.parse_object(data)
    except ValueError as error:
        # The best checkpoint has to stay in the folder for when the file has been mended.
        best = _BEST_IN_STATE.search(data)
        name = _base_name(best[1].decode(errors="replace")) if best else None
        is_being_written = json.ends_early(data)
        return CheckpointFacts(best=name, problem="" if is_being_written else f"{path!r} cannot be read: {error}")
    facts = CheckpointFacts(_first(state.get("global_step")), best=_base_name(state.get("best_model_checkpoint")))
    log = state.get("log_history")
    for entry in map(_numbers, log if isinstance(log, list) else ()):
        if entry.pop("step", None) == facts.step:
            facts.metrics |= entry
    return facts


def _best_of_lightning(callbacks: Tree) -> str | None:
    for state in map(entries_of, entries_of(callbacks).values()):
        if state.get("monitor"):
            return _base_name(state.get("best_model_path"))
    return None

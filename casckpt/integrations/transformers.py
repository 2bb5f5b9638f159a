"""Keeps the checkpoints of Transformers' `Trainer` in a store."""

import json
import shutil
import signal
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, NotFoundError, UsageError, warn
from casckpt._base.events import OnEvent, checked_callback
from casckpt._base.tokens import holds_token
from casckpt._base.units import parse_duration
from casckpt._format.precision import parse_compact, parse_precision
from casckpt._format.record import Best
from casckpt._format.selection import Patterns, Selection
from casckpt._run.cadence import Every
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.config import allowed_changes
from casckpt._run.push.remote import Location, Remotes, as_remotes
from casckpt._run.resume import ResumeRequest, Source
from casckpt._run.schedule import Schedule
from casckpt._run.signals import Termination
from casckpt._run.state import TrainingState
from casckpt._state import plain_config
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.resolver import TRAINERS_BEST, Ref, some
from casckpt._store.history.retention import Keep
from casckpt.integrations._folder_target import FolderTarget
from casckpt.integrations._node_files import MissingItems
from casckpt.integrations._nodes import Files, Nodes, waiting_for_all
from casckpt.integrations._pretrained import from_pretrained
from casckpt.integrations._retuning import Record
from casckpt.integrations._trainer_settings import TrainerSettings

__all__ = ["CasckptCallback", "from_pretrained"]

_ARGUMENTS_FILE, _STATE_FILE, _UNFINISHED_FILE = (
    "training_args.bin",
    "trainer_state.json",
    "checkpoint-is-incomplete.txt",
)
_NOTES_FILE = "casckpt_notes.json"
"""In each checkpoint folder: what its optimizer was built with."""
_IN_USE_FILE = "_casckpt"
"""In `output_dir` during training, so that a folder left by a kill before it was stored is known as the run's own."""


class _Inherited(NamedTuple):
    """The best step that a fork has from its parent."""

    step: int
    metrics: dict[str, Any]
    origin: str
    """The ref that the fork started from."""


class CasckptCallback(TrainerCallback):
    """Moves each of Trainer's checkpoint folders into a store, and leaves only the best one in `output_dir`.

    The other arguments are `Run`'s. Unless `keep` is given, `args.save_total_limit` sets it.
    With several processes, make one in each; they need an `output_dir` that all see, or `args.save_on_each_node`.
    """

    def __init__(
        self,
        args: TrainingArguments,
        path: Location,
        name: str = "main",
        *,
        keep: Keep | None = None,
        remotes: Remotes = (),
        every: Every = None,
        time_limit: float | str | timedelta | None = None,
        config: Any = None,
        precision: Literal["compact"] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        if not isinstance(args, TrainingArguments):
            raise UsageError("the TrainingArguments come first, as in CasckptCallback(args, 'ckpt')")
        if keep is None and (args.save_total_limit or 0) > 0:
            keep = Keep(last=args.save_total_limit)
        remotes = as_remotes(remotes)
        parse_compact(precision)
        self._args = args
        self._every, self._config, self._precision = every, config, parse_precision(precision)
        self._open = partial(
            Checkpointer,
            path,
            name,
            keep=keep,
            remotes=remotes,
            on_event=checked_callback(on_event),
        )
        self._deadline = None if time_limit is None else clock.monotonic() + parse_duration(time_limit, "time_limit")
        on_each_node = args.save_on_each_node and args.world_size > 1 and torch.distributed.is_initialized()
        self._is_leader = (args.local_process_index if on_each_node else args.process_index) == 0
        zero_config = args.deepspeed_plugin and args.deepspeed_plugin.deepspeed_config
        self._nodes = Nodes.find(self._is_leader, zero_config) if on_each_node else Nodes()
        self._missing = MissingItems(path, remotes)
        self._written: dict[int, str] = {}
        """The steps whose folders `resume` wrote, with their refs."""
        self._open_state: TrainingState | None = None
        self._signal = Termination()
        self._resumed_step: int | None = None
        self._stored_step = 0
        self._stored_folders: set[Path] = set()
        self._older_files: dict[Path, int] = {}
        self._metrics: tuple[int, dict[str, Any]] = (0, {})
        self._stopping = self._warned_of_token = self._has_seen_ranks = False
        self._name, self._settings = name, TrainerSettings(args)
        self._asked: tuple[int | None, Intent] = (None, Intent())
        """The step that `resume` wrote, and whose hyperparameters it is to have."""
        self._inherited: _Inherited | None = None
        if self._is_leader:
            self._checkpointer()

    def resume(
        self,
        ref: Ref = "latest",
        *,
        allow_changes: Patterns = (),
        offline: bool = False,
        keep_hyperparameters: bool | None = None,
        source: Source = None,
    ) -> str | None:
        """Writes a step, and the best one before it, into `output_dir`.

        Returns the value for `trainer.train(resume_from_checkpoint=...)`: the folder, or None for an empty run.
        The arguments are those of `Run.resume`. An edited hyperparameter is applied, or refused, as training begins.
        From a `source` only that step is fetched, so Trainer looks for its best step anew.
        """
        allowed = allowed_changes(allow_changes)
        self._written, request = {}, ResumeRequest.of(self._name, ref, source, offline=offline)
        with self._waiting_for_leaders():
            step, is_fork = self._resume(request, allowed) if self._is_leader else (None, False)
        found: list[Any] = [step, is_fork, self._written]
        if self._args.world_size > 1:
            _accelerate().broadcast_object_list(found)
        step, is_fork, self._written = found
        if self._nodes.files.elsewhere:
            # A fork stores its own copy of the best step, which its parent may rotate away before training ends.
            refs = {at: [ref, f"{self._name}:{at}"] if is_fork else [ref] for at, ref in self._written.items()}
            missing = MissingItems(request.source, ()) if request.source else self._missing
            missing.serve({self._folder(at): refs[at] for at in refs})
        self._asked = step, Intent(keep_hyperparameters, is_fork or bool(allowed))
        return None if step is None else str(self._folder(step))

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._settings.note_given(more.get("optimizer"), more.get("lr_scheduler"))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if state.is_hyper_param_search:
            raise UsageError("a run holds one history, not a search's trials; search without CasckptCallback")
        with self._waiting_for_leaders():
            if self._is_leader:
                with self._nodes.together():
                    if state.global_step != self._resumed_step:
                        self._require_no_later_step(state.global_step)
                    elif not state.global_step:
                        self._refuse_other_checkpoints()
                self._checkpointer().is_due(state.global_step)
        self._settings.begin(more.get("optimizer"), more.get("lr_scheduler"), self._resumed_with(state.global_step))
        if self._is_leader:
            self._output_dir.mkdir(parents=True, exist_ok=True)
            (self._output_dir / _IN_USE_FILE).touch()
        self._stored_step, self._stopping = state.global_step, False
        older = self._output_dir.glob("checkpoint-*/**/*") if self._is_leader else ()
        self._older_files = {file: file.stat().st_mtime_ns for file in older if file.is_file()}
        # Every rank watches for signals. The handler goes in only now, on top of Trainer's, which calls no earlier one.
        self._signal.stop_watching()
        self._signal = Termination()
        self._signal.watch()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A stored folder stays until now, because other callbacks read it in `on_save`, and other ranks resume from it.
        self._remove_stored_folders(state)
        is_last = control.should_training_stop and args.save_strategy == "no"
        is_due = self._is_leader and self._checkpointer().is_due(state.global_step)
        if self._on_any_rank(is_due or self._signal.received) or is_last:
            control.should_save = True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, earlier = self._metrics
        numbers = {name: value for name, value in more["metrics"].items() if isinstance(value, Real)}
        self._metrics = state.global_step, (earlier if step == state.global_step else {}) | numbers

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # This also waits until every rank has written its files.
        terminated = self._on_any_rank(self._signal.received)
        with self._waiting_for_leaders():
            if self._is_leader:
                self._store(state.global_step, state)
        if not self._has_seen_ranks:
            self._require_all_ranks(self._folder(state.global_step))
        if self._on_any_rank(terminated or (self._is_leader and self._checkpointer().is_stopping)):
            self._stopping = control.should_training_stop = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Trainer takes a stop for the end of an epoch, and would evaluate and save where an unbroken run does not.
        if self._stopping and state.epoch % 1:
            control.should_evaluate = control.should_save = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Trainer's own SIGTERM checkpoint has no event. Its last log entry comes before it may delete that folder.
        # Transformers 4 has no such checkpoint. Nodes cannot store one together, as only some may have written it.
        is_alone = self._is_leader and not self._nodes.group
        if getattr(args, "enable_jit_checkpoint", False) and control.should_training_stop and is_alone:
            for step in (state.global_step - 1, state.global_step):
                if step > self._stored_step and self._is_newly_written(self._folder(step)):
                    self._store(step, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        opened, self._open_state, self._resumed_step = self._open_state, None, None
        self._remove_stored_folders(state)
        if self._is_leader:
            (self._output_dir / _IN_USE_FILE).unlink(missing_ok=True)
        self._missing.serve({})
        try:
            # The others wait for the last push: their next collective would time out, and their exit end the job.
            with self._waiting_for_leaders():
                if opened:
                    opened.checkpointer.close()
            self._signal.reached_a_rank = self._on_any_rank(self._signal.received)
        finally:
            self._signal.stop_watching()
        if self._signal.reached_a_rank:
            _remove_trainers_handler()
        self._signal.finish()

    def _waiting_for_leaders(self) -> AbstractContextManager[None]:
        return waiting_for_all() if self._args.world_size > 1 else nullcontext()

    def _state(self) -> TrainingState:
        """Opens the run, for each `train` anew, with the time that is left."""
        if not self._open_state:
            left = None if self._deadline is None else max(self._deadline - clock.monotonic(), 0.001)
            schedule, config = Schedule(self._every, left), plain_config(self._config)
            checkpointer = self._open(schedule=schedule, config=config, group=self._nodes.group)
            # A folder is deleted once it is stored, so its save must have landed by then.
            self._open_state = TrainingState(checkpointer, self._precision, background=False)
        return self._open_state

    def _checkpointer(self) -> Checkpointer:
        return self._state().checkpointer

    @property
    def _output_dir(self) -> Path:
        assert self._args.output_dir is not None  # TrainingArguments fills in a default.
        return Path(self._args.output_dir)

    def _folder(self, step: int) -> Path:
        return self._output_dir / f"checkpoint-{step}"

    def _on_any_rank(self, flag: bool) -> bool:
        if self._args.world_size == 1:
            return flag
        # Through Accelerate, as Trainer does it: on a TPU, torch.distributed is not initialised.
        return bool(_accelerate().reduce(torch.tensor(int(flag), device=self._args.device), "sum"))

    def _require_no_later_step(self, step: int) -> None:
        with suppress(NotFoundError):
            if (latest := self._checkpointer().reader.info()).step > step:
                raise UsageError(
                    f"run {latest.run!r} is already at step {latest.step}, and training from step {step} would "
                    "start it over; call trainer.train(resume_from_checkpoint=callback.resume()), "
                    "or give this run another name"
                )

    def _refuse_other_checkpoints(self) -> None:
        """Before a start from step 0, in which Trainer would write over them or rotate them away."""
        folders = (file.parent for file in self._output_dir.glob(f"checkpoint-*/{_STATE_FILE}"))
        others = sorted(folder.name for folder in folders if not (folder / _NOTES_FILE).exists())
        if others and not (self._output_dir / _IN_USE_FILE).exists():
            raise UsageError(
                f"starting from step 0 is refused, as {self._output_dir} holds {some(others)}, which the store lacks; "
                "go on from there with trainer.train(resume_from_checkpoint=callback.resume() or True), "
                "or choose another output_dir"
            )

    def _resumed_with(self, step: int) -> tuple[Intent, Record] | None:
        (resumed, intent), self._asked = self._asked, (None, Intent())
        if not step:
            return None
        # A folder that did not come from `resume` is loaded as Trainer always does it.
        return (intent, _notes(self._folder(step)).get("built", {})) if step == resumed else (Intent(False), {})

    def _require_all_ranks(self, folder: Path) -> None:
        args, unseen = self._args, []
        if args.world_size > 1 and self._is_leader and not args.save_only_model and not self._nodes.group:
            unseen = [rank for rank in range(args.world_size) if not (folder / f"rng_state_{rank}.pth").exists()]
        if self._on_any_rank(bool(unseen)):
            raise UsageError(
                f"rank 0 does not see the files of {f'rank {some(unseen)}' if unseen else 'all ranks'} in "
                f"{self._output_dir}, so its steps would not resume; give all ranks one output_dir, "
                "or set save_on_each_node=True"
            )
        self._has_seen_ranks = True

    def _is_newly_written(self, folder: Path) -> bool:
        file = folder / _STATE_FILE
        is_whole = file.exists() and not (folder / _UNFINISHED_FILE).exists()
        return is_whole and file.stat().st_mtime_ns != self._older_files.get(file)

    def _store(self, step: int, state: TrainerState) -> None:
        saved, folder, best = self._state(), self._folder(step), _best_folder(state)
        if metric := self._args.metric_for_best_model:
            mode = "max" if self._args.greater_is_better else "min"
            saved.checkpointer.trainer_best = Best(f"eval_{metric.removeprefix('eval_')}", mode)
        inherited, self._inherited = self._inherited, None
        if inherited and self._folder(inherited.step) == best:
            # The fork gets its own copy, which costs no chunk, since its parent may rotate that step away.
            notes = _notes(best) | {"origin": inherited.origin}
            saved.save(
                inherited.step, {}, metrics=inherited.metrics, tags=TRAINERS_BEST, files=self._files(best, notes)
            )
        if self._nodes.group and step > self._stored_step:
            self._remove_older_files(folder)
        files = self._files(folder, {"built": self._settings.record()})
        evaluated_step, metrics = self._metrics
        # `is_due` times the gaps between its calls, so this makes the time limit allow for evaluating and writing too.
        saved.checkpointer.is_due(step)
        tags = [TRAINERS_BEST] if folder == best else []
        saved.save(step, {}, metrics=metrics if evaluated_step == step else None, tags=tags, files=files)
        self._stored_step, self._resumed_step = step, None
        self._stored_folders.add(folder)

    def _remove_older_files(self, folder: Path) -> None:
        """In a killed job this node may have had other ranks. Their files would be stored in place of the new ones."""
        for file, written in self._older_files.items():
            with suppress(FileNotFoundError):
                if folder in file.parents and file.stat().st_mtime_ns == written:
                    file.unlink()

    def _files(self, folder: Path, notes: dict[str, Any]) -> Files:
        if folder.exists():  # A node may have written nothing.
            (folder / _NOTES_FILE).write_text(json.dumps(notes))
        files = self._nodes.own_files(folder)
        arguments = folder / _ARGUMENTS_FILE
        if _ARGUMENTS_FILE in files and (self._args.hub_token or holds_token(arguments.read_bytes())):
            del files[_ARGUMENTS_FILE]
            if not self._warned_of_token:
                self._warned_of_token = True
                warn(
                    f"{_ARGUMENTS_FILE} holds an access token, so it is left out of the store; resuming does not "
                    "need it. To keep it, set HF_TOKEN in place of hub_token"
                )
        return files

    def _remove_stored_folders(self, state: TrainerState) -> None:
        # Trainer uploads these from another thread, and rotates them itself.
        if self._args.push_to_hub and self._args.hub_strategy in ("checkpoint", "all_checkpoints"):
            return
        for folder in self._stored_folders - {_best_folder(state)}:
            shutil.rmtree(folder, ignore_errors=True)
            self._stored_folders.remove(folder)

    def _resume(self, request: ResumeRequest, allowed: Selection | None) -> tuple[int | None, bool]:
        """Returns the step, and whether it is another run's."""
        checkpointer = self._checkpointer()
        target = FolderTarget(checkpointer, request, allowed, self._folder_to_restore, self._nodes.files)
        step = checkpointer.resume(lambda: target)
        self._inherited = None
        if not step:
            self._resumed_step = 0
            return None, False
        self._stored_folders.add(self._folder(step))
        self._written[step] = target.ref
        if self._nodes.group and not request.offline:
            # A node may need files of the best step that another has not pushed yet.
            with self._nodes.together():
                checkpointer.wait()
        origin, parent_run = None, target.ref.rpartition(":")[0]
        if request.run != self._name:
            origin = target.ref
        elif request.ref in ("latest", "healthy") and (origin := _notes(self._folder(step)).get("origin")):
            # The fork has only its inherited best, as its first save was cut off.
            parent = checkpointer.reader.info(origin)
            step, parent_run = parent.step, parent.run
            self._write_folder(step, origin)
        if request.source:
            _forget_best(self._folder(step))
        elif (best := self._write_best(self._folder(step), parent_run)) is not None and origin:
            self._inherited = _Inherited(best, self._metrics_of(f"{parent_run}:{best}"), origin)
        # A killed process may have left the folders of steps that it had stored.
        stored = self._nodes.first(checkpointer.reader.steps())
        self._stored_folders.update(self._folder(older) for older in stored if older < step)
        self._resumed_step = step
        return step, bool(origin)

    def _metrics_of(self, ref: str) -> dict[str, Any]:
        with suppress(NotFoundError):
            return dict(self._checkpointer().reader.info(ref).metrics)
        return {}

    def _folder_to_restore(self, step: int) -> Path:
        """Returns where a stored step is to be written."""
        # One that is left from another run must not pass for this step's.
        (self._folder(step) / _NOTES_FILE).unlink(missing_ok=True)
        return self._folder(step)

    def _write_folder(self, step: int, ref: str) -> None:
        with self._nodes.together():
            self._nodes.files.restore(self._checkpointer().reader, ref, self._folder_to_restore(step))
        self._stored_folders.add(self._folder(step))
        self._written[step] = ref

    def _write_best(self, resumed: Path, run: str) -> int | None:
        """Returns Trainer's best step so far, if it has one."""
        saved = json.loads((resumed / _STATE_FILE).read_bytes())
        if not saved.get("best_model_checkpoint"):
            return None
        step = int(saved["best_model_checkpoint"].rpartition("-")[2])
        # `output_dir` may be another one on this machine.
        best = self._folder(step)
        saved["best_model_checkpoint"] = str(best)
        try:
            if best != resumed:
                self._write_folder(step, f"{run}:{step}")
        except (NotFoundError, DamagedError) as error:
            if not self._nodes.first(_is_best_of(best, saved)):
                if self._args.load_best_model_at_end:
                    raise type(error)(
                        f"Trainer's best step so far, {step}, cannot be restored; put its folder at {best}, or resume "
                        f"once with load_best_model_at_end=False, which looks for the best anew: {error}"
                    ) from error
                _forget_best(resumed)
                return None
        (resumed / _STATE_FILE).write_text(json.dumps(saved, indent=2))
        return step


def _forget_best(folder: Path) -> None:
    saved = json.loads((folder / _STATE_FILE).read_bytes())
    saved |= dict.fromkeys(saved.keys() & {"best_model_checkpoint", "best_metric", "best_global_step"})
    (folder / _STATE_FILE).write_text(json.dumps(saved, indent=2))


def _is_best_of(folder: Path, state: dict[str, Any]) -> bool:
    """Whether a folder that is on the disk is the best step of this Trainer state, and not another run's."""
    file = folder / _STATE_FILE
    return file.exists() and json.loads(file.read_bytes()).get("best_metric") == state.get("best_metric")


def _best_folder(state: TrainerState) -> Path | None:
    return Path(state.best_model_checkpoint) if state.best_model_checkpoint else None


def _notes(folder: Path) -> dict[str, Any]:
    """Empty for a step of casckpt 0.1."""
    file = folder / _NOTES_FILE
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _remove_trainers_handler() -> None:
    """That of `enable_jit_checkpoint` has done its work, and is no sign that the program wants to go on."""
    manager = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if (earlier := getattr(manager, "_original_sigterm_handler", None)) is not None:
        signal.signal(signal.SIGTERM, earlier)


def _accelerate() -> Any:
    """Imports its utilities late, since a machine that only calls `from_pretrained` need not have it."""
    from accelerate import utils

    return utils

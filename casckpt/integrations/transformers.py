"""Keeps the checkpoints of Transformers' `Trainer` in a store."""

import json
import shutil
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import broadcast_object_list, reduce
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from casckpt._base.errors import DamagedError, NotFoundError, UsageError, warn
from casckpt._base.events import OnEvent, checked_callback
from casckpt._base.tokens import holds_token
from casckpt._base.units import parse_duration
from casckpt._format.precision import parse_compact
from casckpt._format.selection import Patterns
from casckpt._run.cadence import Every
from casckpt._run.push.remote import Remotes, as_remotes
from casckpt._run.run import Location, Run
from casckpt._run.signals import Termination
from casckpt._store.history.resolver import TRAINERS_BEST, Ref, some, split_ref
from casckpt._store.history.retention import Keep
from casckpt.integrations._nodes import Nodes

__all__ = ["CasckptCallback"]

_ARGUMENTS_FILE, _STATE_FILE, _UNFINISHED_FILE = (
    "training_args.bin",
    "trainer_state.json",
    "checkpoint-is-incomplete.txt",
)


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
        # A folder is deleted once it is stored, so its save must have landed by then.
        self._open = partial(
            Run,
            path,
            name,
            keep=keep,
            remotes=remotes,
            every=every,
            config=config,
            precision=precision,
            on_event=checked_callback(on_event),
            background=False,
        )
        self._deadline = None if time_limit is None else time.monotonic() + parse_duration(time_limit, "time_limit")
        on_each_node = args.save_on_each_node and args.world_size > 1 and torch.distributed.is_initialized()
        self._is_leader = (args.local_process_index if on_each_node else args.process_index) == 0
        self._nodes = Nodes.find(self._is_leader) if on_each_node else Nodes()
        self._open_run: Run | None = None
        self._signal = Termination()
        self._resumed_step: int | None = None
        self._stored_step = 0
        self._stored_folders: set[Path] = set()
        self._older_files: dict[Path, int] = {}
        self._metrics: tuple[int, dict[str, Any]] = (0, {})
        self._stopping = self._warned_of_token = False
        if self._is_leader:
            self._run()

    def resume(self, ref: Ref = "latest", *, allow_changes: Patterns = (), offline: bool = False) -> str | None:
        """Writes a step, and the best one before it, into `output_dir`.

        Returns the value for `trainer.train(resume_from_checkpoint=...)`: the folder, or None for an empty run.
        """
        step = [self._resume(ref, allow_changes, offline) if self._is_leader else None]
        if self._args.world_size > 1:
            broadcast_object_list(step)
        return None if step[0] is None else str(self._folder(step[0]))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_hyper_param_search:
            raise UsageError("a run holds one history, not a search's trials; search without CasckptCallback")
        if self._is_leader:
            if state.global_step != self._resumed_step:
                with self._nodes.together():
                    self._require_no_later_step(state.global_step)
            self._run().due(state.global_step)
        self._stored_step, self._stopping = state.global_step, False
        self._older_files = {file: file.stat().st_mtime_ns for file in self._output_dir.glob(f"*/{_STATE_FILE}")}
        # Every rank watches for SIGTERM. The handler goes in only now, on top of Trainer's, which calls no earlier one.
        self._signal.stop_watching()
        self._signal = Termination()
        self._signal.watch()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A stored folder stays until now, because other callbacks read it in `on_save`, and other ranks resume from it.
        self._remove_stored_folders(state)
        is_last = control.should_training_stop and args.save_strategy == "no"
        is_due = self._is_leader and self._run().due(state.global_step)
        if self._on_any_rank(is_due or self._signal.received) or is_last:
            control.should_save = True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, earlier = self._metrics
        numbers = {name: value for name, value in more["metrics"].items() if isinstance(value, Real)}
        self._metrics = state.global_step, (earlier if step == state.global_step else {}) | numbers

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # This also waits until every rank has written its files.
        terminated = self._on_any_rank(self._signal.received)
        if self._is_leader:
            self._store(state.global_step, state)
            self._warn_of_unseen_ranks(self._folder(state.global_step))
        if self._on_any_rank(terminated or (self._is_leader and self._run().should_stop)):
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
        run, self._open_run, self._resumed_step = self._open_run, None, None
        self._remove_stored_folders(state)
        self._signal.stop_watching()
        if run:
            run.close()
        if self._signal.deferred:
            raise self._signal.deferred

    def _run(self) -> Run:
        """Opened again for each `train`, with the time that is left."""
        if not self._open_run:
            left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0.001)
            self._open_run = self._open(time_limit=left, group=self._nodes.group)
        return self._open_run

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
        return bool(reduce(torch.tensor(int(flag), device=self._args.device), "sum"))

    def _require_no_later_step(self, step: int) -> None:
        with suppress(NotFoundError):
            if (latest := self._run().info()).step > step:
                raise UsageError(
                    f"run {latest.run!r} is already at step {latest.step}, and training from step {step} would "
                    "start it over; call trainer.train(resume_from_checkpoint=callback.resume()), "
                    "or give this run another name"
                )

    def _warn_of_unseen_ranks(self, folder: Path) -> None:
        args = self._args
        if args.world_size > 1 and not args.save_only_model and not self._nodes.group:
            unseen = [rank for rank in range(args.world_size) if not (folder / f"rng_state_{rank}.pth").exists()]
            if unseen:
                warn(
                    f"rank 0 does not see the files of rank {some(unseen)} in {self._output_dir}, so the stored steps "
                    "lack them and may not resume; give all ranks one output_dir, or set save_on_each_node=True"
                )

    def _is_newly_written(self, folder: Path) -> bool:
        file = folder / _STATE_FILE
        is_whole = file.exists() and not (folder / _UNFINISHED_FILE).exists()
        return is_whole and file.stat().st_mtime_ns != self._older_files.get(file)

    def _store(self, step: int, state: TrainerState) -> None:
        run, folder = self._run(), self._folder(step)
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
        evaluated_step, metrics = self._metrics
        # `due` times the gaps between its calls, so this makes the time limit allow for evaluating and writing too.
        run.due(step)
        tags = [TRAINERS_BEST] if folder == _best_folder(state) else []
        run.save(step, {}, metrics=metrics if evaluated_step == step else None, tags=tags, files=files)
        self._stored_step, self._resumed_step = step, None
        self._stored_folders.add(folder)

    def _remove_stored_folders(self, state: TrainerState) -> None:
        # Trainer uploads these from another thread, and rotates them itself.
        if self._args.push_to_hub and self._args.hub_strategy in ("checkpoint", "all_checkpoints"):
            return
        for folder in self._stored_folders - {_best_folder(state)}:
            shutil.rmtree(folder, ignore_errors=True)
            self._stored_folders.remove(folder)

    def _resume(self, ref: Ref, allow_changes: Patterns, offline: bool) -> int | None:
        run = self._run()
        step = run.resume({}, ref, allow_changes=allow_changes, offline=offline)
        if self._nodes.group and step and not offline:
            # A node may need files that another has not pushed yet.
            with self._nodes.together():
                run.wait()
        if split_ref(ref, "") != ("", "latest"):
            info = run.info(ref)
            source = f"{info.run}:"
            self._write_folder(step, source + info.ref)
        elif step:
            source, step = "", self._write_newest_intact(step, allow_changes, offline)
        else:
            self._resumed_step = 0
            return None
        self._write_best(self._folder(step), source)
        # A killed process may have left the folders of steps that it had stored.
        stored = self._nodes.first(run.steps())
        self._stored_folders.update(self._folder(older) for older in stored if older < step)
        self._resumed_step = step
        return step

    def _write_folder(self, step: int, ref: Ref) -> None:
        with self._nodes.together():
            self._run().restore_files(self._folder(step), ref, overwrite=True)
        self._stored_folders.add(self._folder(step))

    def _write_newest_intact(self, latest: int, allow_changes: Patterns, offline: bool) -> int:
        """`Run.resume` checks a step's state, but its files are first read here."""
        run, damage = self._run(), []
        for step in (latest, *(older for older in reversed(self._nodes.first(run.steps())) if older < latest)):
            try:
                self._write_folder(step, step)
            except DamagedError as error:
                damage.append(error)
                continue
            if damage:
                run.resume({}, step, allow_changes=allow_changes, offline=offline)
                warn(f"RESUMING FROM THE OLDER STEP {step}, the newest that is intact: {damage[0]}")
            return step
        raise damage[0]

    def _write_best(self, resumed: Path, source: str) -> None:
        saved = json.loads((resumed / _STATE_FILE).read_bytes())
        if not saved.get("best_model_checkpoint"):
            return
        step = int(saved["best_model_checkpoint"].rpartition("-")[2])
        if self._folder(step) != resumed:
            try:
                self._write_folder(step, f"{source}{step}")
            except (NotFoundError, DamagedError) as error:
                warn(f"Trainer's best step so far, {step}, cannot be restored: {error}")
        # `output_dir` may be another one on this machine.
        saved["best_model_checkpoint"] = str(self._folder(step))
        (resumed / _STATE_FILE).write_text(json.dumps(saved, indent=2))


def _best_folder(state: TrainerState) -> Path | None:
    return Path(state.best_model_checkpoint) if state.best_model_checkpoint else None

"""Keeps the checkpoints of Transformers' `Trainer` in a store."""

import signal
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any, Literal

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._base.events import OnEvent
from casckpt._format.precision import parse_compact
from casckpt._format.selection import Patterns
from casckpt._run.cadence import Every
from casckpt._run.config import allowed_changes
from casckpt._run.push.remote import Location, Remotes
from casckpt._run.resume import ResumeRequest, Source
from casckpt._run.signals import Termination
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.resolver import Ref, some
from casckpt._store.history.retention import Keep
from casckpt.integrations._nodes import Nodes, waiting_for_all
from casckpt.integrations._pretrained import from_pretrained
from casckpt.integrations._retuning import BuiltWith
from casckpt.integrations._trainer_run import TrainerRun
from casckpt.integrations._transformers_folders import CheckpointFolders, best_folder
from casckpt.integrations._transformers_resume import FolderResume, InheritedBest
from casckpt.integrations._transformers_settings import TrainerSettings

__all__ = ["CasckptCallback", "from_pretrained"]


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
        parse_compact(precision)
        self._args = args
        self._run = TrainerRun(
            path,
            name,
            keep=keep,
            remotes=remotes,
            precision=precision,
            on_event=on_event,
            background=False,  # A folder is deleted once it is stored, so its save must have landed by then.
            every=every,
            time_limit=time_limit,
            config=config,
        )
        on_each_node = args.save_on_each_node and args.world_size > 1 and torch.distributed.is_initialized()
        self._is_leader = (args.local_process_index if on_each_node else args.process_index) == 0
        if on_each_node:
            zero_config = args.deepspeed_plugin and args.deepspeed_plugin.deepspeed_config
            self._run.nodes = Nodes.find(self._is_leader, zero_config)
        self._folders = CheckpointFolders(args, self._run)
        self._settings = TrainerSettings(args)
        self._signal = Termination()
        self._resumed_step: int | None = None
        """What `resume` found, until training has saved or ended: a step, or 0 for an empty run."""
        self._intent = Intent()
        """Whose hyperparameters that step is to have."""
        self._inherited: InheritedBest | None = None
        self._stored_step = 0
        self._metrics: dict[int, dict[str, Any]] = {}
        """Those of the last step that was evaluated, under its number."""
        self._is_stopping = self._has_seen_all_ranks = False
        if self._is_leader:
            self._run.open()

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
        run, allowed = self._run, allowed_changes(allow_changes)
        request = ResumeRequest.of(run.name, ref, source, offline=offline)
        own = FolderResume(run, self._folders, request, allowed)
        with self._waiting_for_leaders():
            step = own.resume(needs_best=self._args.load_best_model_at_end) if self._is_leader else 0
        found: list[Any] = [step, bool(own.origin), own.written]
        if self._args.world_size > 1:
            _accelerate().broadcast_object_list(found)
        step, is_fork, written = found
        # A fork stores its own copy of the best step, which its parent may rotate away before training ends.
        refs = {at: [ref, f"{run.name}:{at}"] if is_fork else [ref] for at, ref in written.items()}
        run.serve_missing_items({self._folders.of(at): refs[at] for at in refs}, request.source)
        self._resumed_step = step
        self._intent = Intent(keep_hyperparameters, is_fork or bool(allowed))
        self._inherited = own.inherited
        return str(self._folders.of(step)) if step else None

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        """Notes the settings of an optimizer and a scheduler that the script has given to Trainer."""
        self._settings.note_given(more.get("optimizer"), more.get("lr_scheduler"))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        """Refuses to start the run over, applies or refuses edited hyperparameters, and watches for signals."""
        if state.is_hyper_param_search:
            raise UsageError("a run holds one history, not a search's trials; search without CasckptCallback")
        step = state.global_step
        with self._waiting_for_leaders():
            if self._is_leader:
                with self._run.nodes.together():
                    if step != self._resumed_step:
                        self._require_no_later_step(step)
                    elif not step:
                        self._folders.refuse_other_checkpoints()
                self._run.checkpointer.is_due(step)
        self._settings.begin(more.get("optimizer"), more.get("lr_scheduler"), self._loaded_with(step))
        if self._is_leader:
            self._folders.begin_training()
        self._stored_step = step
        self._is_stopping = False
        # The handler goes in only now, on top of Trainer's, which calls no earlier one.
        self._signal.stop_watching()
        self._signal = Termination()
        self._signal.watch()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Deletes the stored folders, and asks Trainer to save if that is due or a signal has come."""
        # A stored folder stays until now, because other callbacks read it in `on_save`, and other ranks resume from it.
        self._folders.remove_stored(state)
        is_last = control.should_training_stop and args.save_strategy == "no"
        is_due = self._is_leader and self._run.checkpointer.is_due(state.global_step)
        if self._on_any_rank(is_due or self._signal.received) or is_last:
            control.should_save = True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        """Keeps the metrics for a save of this step."""
        self._metrics = {state.global_step: self._metrics.get(state.global_step, {}) | more["metrics"]}

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Stores the folder that Trainer has just written, and stops training if that was the last save."""
        # This also waits until every rank has written its files.
        terminated = self._on_any_rank(self._signal.received)
        with self._waiting_for_leaders():
            if self._is_leader:
                self._store(state.global_step, state)
        self._resumed_step = None
        if not self._has_seen_all_ranks:
            self._require_files_of_all_ranks(state.global_step)
        if self._on_any_rank(terminated or (self._is_leader and self._run.checkpointer.is_stopping)):
            self._is_stopping = control.should_training_stop = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Keeps Trainer from evaluating and saving at a stop, which it takes for the end of an epoch."""
        if self._is_stopping and state.epoch % 1:
            control.should_evaluate = control.should_save = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Stores Trainer's own SIGTERM checkpoint. It has no event, but a log entry comes before it may be deleted."""
        # Transformers 4 has no such checkpoint. Nodes cannot store one together, as only some may have written it.
        is_alone = self._is_leader and not self._run.nodes.group
        if getattr(args, "enable_jit_checkpoint", False) and control.should_training_stop and is_alone:
            for step in (state.global_step - 1, state.global_step):
                if step > self._stored_step and self._folders.is_newly_written(step):
                    self._store(step, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Waits for the last push, and after a signal ends the program."""
        checkpointer = self._run.release()
        self._resumed_step = None
        if self._is_leader:
            self._folders.end_training(state)
        self._run.serve_missing_items({}, None)
        try:
            # The others wait for the last push: their next collective would time out, and their exit end the job.
            with self._waiting_for_leaders():
                if checkpointer:
                    checkpointer.close()
            self._signal.reached_a_rank = self._on_any_rank(self._signal.received)
        finally:
            self._signal.stop_watching()
        if self._signal.reached_a_rank:
            _remove_trainers_handler()
        self._signal.finish()

    def _waiting_for_leaders(self) -> AbstractContextManager[None]:
        return waiting_for_all() if self._args.world_size > 1 else nullcontext()

    def _on_any_rank(self, flag: bool) -> bool:
        """Collective. Returns whether the flag holds on some rank."""
        if self._args.world_size == 1:
            return flag
        # Through Accelerate, as Trainer does it: on a TPU, torch.distributed is not initialised.
        return bool(_accelerate().reduce(torch.tensor(int(flag), device=self._args.device), "sum"))

    def _require_no_later_step(self, step: int) -> None:
        with suppress(NotFoundError):
            if (latest := self._run.reader.info()).step > step:
                raise UsageError(
                    f"run {latest.run!r} is already at step {latest.step}, and training from step {step} would "
                    "start it over; call trainer.train(resume_from_checkpoint=callback.resume()), "
                    "or give this run another name"
                )

    def _loaded_with(self, step: int) -> tuple[Intent, BuiltWith] | None:
        """Returns whose hyperparameters the user wants, and what the loaded step's were built with, if there is one."""
        if not step:
            return None
        if step != self._resumed_step:  # A folder that did not come from `resume` is loaded as Trainer always does it.
            return Intent(False), {}
        return self._intent, self._folders.notes(step).get("built", {})

    def _require_files_of_all_ranks(self, step: int) -> None:
        """Collective. Raises if the one leader has stored a folder that lacks the other ranks' files."""
        args, folder = self._args, self._folders.of(step)
        unseen = []
        if args.world_size > 1 and self._is_leader and not args.save_only_model and not self._run.nodes.group:
            unseen = [rank for rank in range(args.world_size) if not (folder / f"rng_state_{rank}.pth").exists()]
        if self._on_any_rank(bool(unseen)):
            raise UsageError(
                f"rank 0 does not see the files of {f'rank {some(unseen)}' if unseen else 'all ranks'} in "
                f"{folder.parent}, so its steps would not resume; give all ranks one output_dir, "
                "or set save_on_each_node=True"
            )
        self._has_seen_all_ranks = True

    def _store(self, step: int, state: TrainerState) -> None:
        folders = self._folders
        # `is_due` times the gaps between its calls, so this makes the time limit allow for evaluating and writing too.
        self._run.checkpointer.is_due(step)
        inherited, self._inherited = self._inherited, None
        if inherited and folders.of(inherited.step) == best_folder(state):
            # The fork gets its own copy, which costs no chunk, since its parent may rotate that step away.
            notes = folders.notes(inherited.step) | {"origin": inherited.origin}
            folders.store(inherited.step, state, notes, inherited.metrics)
        if self._run.nodes.group and step > self._stored_step:
            folders.remove_older_files(step)  # They would be stored in place of another node's new ones.
        folders.store(step, state, {"built": self._settings.built_with()}, self._metrics.get(step, {}))
        self._stored_step = step


def _remove_trainers_handler() -> None:
    """Removes the handler of `enable_jit_checkpoint`, which would pass for a sign that the program wants to go on."""
    manager = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if (earlier := getattr(manager, "_original_sigterm_handler", None)) is not None:
        signal.signal(signal.SIGTERM, earlier)


def _accelerate() -> Any:
    """Imports its utilities late, since a machine that only calls `from_pretrained` need not have it."""
    from accelerate import utils

    return utils

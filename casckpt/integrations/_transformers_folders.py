"""The `checkpoint-N` folders in the `output_dir` of Transformers' Trainer: storing them, and clearing them away."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments

from casckpt._base.errors import UsageError, warn
from casckpt._base.tokens import holds_token
from casckpt._format.record import Best
from casckpt._store.history.resolver import some
from casckpt.integrations._node_files import is_placeholder
from casckpt.integrations._trainer_run import TrainerRun

STATE_FILE = "trainer_state.json"
NOTES_FILE = "casckpt_notes.json"
"""In each checkpoint folder. It says what the optimizer was built with, and in a fork where that started."""
_ARGUMENTS_FILE = "training_args.bin"
_UNFINISHED_FILE = "checkpoint-is-incomplete.txt"
_IN_USE_FILE = "_casckpt"
"""In `output_dir` during training, so that a folder left by a kill before it was stored is known as the run's own."""


class CheckpointFolders:
    """Looks after `output_dir`. Any rank may read there, but only a node's leader changes anything."""

    def __init__(self, args: TrainingArguments, run: TrainerRun) -> None:
        self._args, self._run = args, run
        self.stored: set[Path] = set()
        """The folders whose steps are in the store, and which may therefore be deleted."""
        self._older_files: dict[Path, int] = {}
        """The modification time of each file that was in the folders when training began."""
        self._has_warned_of_token = False

    @property
    def output_dir(self) -> Path:
        assert self._args.output_dir is not None  # TrainingArguments fills in a default.
        return Path(self._args.output_dir)

    def of(self, step: int) -> Path:
        """Returns the folder of a step."""
        return self.output_dir / f"checkpoint-{step}"

    def notes(self, step: int) -> dict[str, Any]:
        """Returns what `store` noted in a step's folder. A step of casckpt 0.1 has no notes."""
        file = self.of(step) / NOTES_FILE
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def refuse_other_checkpoints(self) -> None:
        """Raises if a start from step 0 would write over Trainer's own checkpoints, or rotate them away."""
        folders = (file.parent for file in self.output_dir.glob(f"checkpoint-*/{STATE_FILE}"))
        others = sorted(folder.name for folder in folders if not (folder / NOTES_FILE).exists())
        if others and not (self.output_dir / _IN_USE_FILE).exists():
            raise UsageError(
                f"starting from step 0 is refused, as {self.output_dir} holds {some(others)}, which the store lacks; "
                "go on from there with trainer.train(resume_from_checkpoint=callback.resume() or True), "
                "or choose another output_dir"
            )

    def begin_training(self) -> None:
        self.output_dir.mkdir(parents=True, exist_ok=True)
        (self.output_dir / _IN_USE_FILE).touch()
        files = self.output_dir.glob("checkpoint-*/**/*")
        self._older_files = {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def end_training(self, state: TrainerState) -> None:
        """Leaves only the best folder, without the empty files that stood for other nodes' ZeRO partitions."""
        self.remove_stored(state)
        for file in self._older_files:
            with suppress(FileNotFoundError):
                if is_placeholder(file):
                    file.unlink()
        (self.output_dir / _IN_USE_FILE).unlink(missing_ok=True)

    def is_newly_written(self, step: int) -> bool:
        """Returns whether Trainer has written all of that step's folder since training began."""
        file = self.of(step) / STATE_FILE
        is_whole = file.exists() and not (self.of(step) / _UNFINISHED_FILE).exists()
        return is_whole and file.stat().st_mtime_ns != self._older_files.get(file)

    def remove_older_files(self, step: int) -> None:
        """Removes what a killed job left in a step's folder. This node may have had other ranks then."""
        for file, written in self._older_files.items():
            with suppress(FileNotFoundError):
                if self.of(step) in file.parents and file.stat().st_mtime_ns == written:
                    file.unlink()

    def store(self, step: int, state: TrainerState, notes: dict[str, Any], metrics: dict[str, Any]) -> None:
        """Saves this node's files of a step's folder, with the notes."""
        args, folder = self._args, self.of(step)
        if folder.exists():  # A node may have written nothing.
            (folder / NOTES_FILE).write_text(json.dumps(notes))
        files = self._run.nodes.own_files(folder)
        if _ARGUMENTS_FILE in files and (args.hub_token or holds_token((folder / _ARGUMENTS_FILE).read_bytes())):
            del files[_ARGUMENTS_FILE]
            if not self._has_warned_of_token:
                self._has_warned_of_token = True
                warn(
                    f"{_ARGUMENTS_FILE} holds an access token, so it is left out of the store; resuming does not "
                    "need it. To keep it, set HF_TOKEN in place of hub_token"
                )
        rule = None
        if metric := args.metric_for_best_model:
            rule = Best(f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
        self._run.save(step, {}, files, metrics, rule, is_best=folder == best_folder(state))
        self.stored.add(folder)

    def remove_stored(self, state: TrainerState) -> None:
        """Deletes the folders that are stored, other than Trainer's best."""
        # Trainer uploads these from another thread, and rotates them itself.
        if self._args.push_to_hub and self._args.hub_strategy in ("checkpoint", "all_checkpoints"):
            return
        for folder in self.stored - {best_folder(state)}:
            shutil.rmtree(folder, ignore_errors=True)
            self.stored.remove(folder)


def best_folder(state: TrainerState) -> Path | None:
    return Path(state.best_model_checkpoint) if state.best_model_checkpoint else None

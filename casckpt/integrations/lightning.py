"""Keeps Lightning's checkpoints in a store, with a small pointer file at each of their paths."""

import os
from typing import TYPE_CHECKING, Any

from casckpt._base.errors import UsageError
from casckpt._base.events import OnEvent
from casckpt._format.precision import Precision
from casckpt._run.push.remote import Location, Remotes
from casckpt._run.resume import Source
from casckpt._store.history.resolver import Ref
from casckpt._store.history.retention import Keep
from casckpt.integrations._lightning_data import as_data, refuse_storage_options
from casckpt.integrations._lightning_pointers import PointerIndex
from casckpt.integrations._lightning_resume import PointerResume
from casckpt.integrations._lightning_shards import ShardedCheckpoints
from casckpt.integrations._lightning_trainer import exit_as_terminated, in_both_packages, retune_after_loading
from casckpt.integrations._trainer_run import TrainerRun

__all__ = ["CasckptIO"]


if TYPE_CHECKING:
    from lightning.pytorch.plugins.io import CheckpointIO
    from lightning.pytorch.strategies import ParallelStrategy
else:
    CheckpointIO = in_both_packages("plugins.io", "CheckpointIO")


class CasckptIO(CheckpointIO):
    """Puts Lightning's checkpoints into a store. Pass it in `Trainer(plugins=[...])`.

    The arguments are `Run`'s; `ModelCheckpoint` decides what is kept.

    The strategies for FSDP and DeepSpeed bypass plugins. Give such a `strategy` here too, as well as to the Trainer.
    """

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        remotes: Remotes = (),
        precision: Precision = None,
        strategy: "ParallelStrategy | None" = None,
        on_event: OnEvent | None = None,
    ) -> None:
        # Tags keep the steps that `ModelCheckpoint` wants.
        self._run = TrainerRun(
            path, name, keep=Keep(last=1), remotes=remotes, precision=precision, on_event=on_event, background=True
        )
        self._has_saved = False
        self._index = PointerIndex(self._run)
        self._resume = PointerResume(self._index)
        self._shards = None if strategy is None else ShardedCheckpoints(strategy, self._index, self._resume)

    def resume(
        self, dirpath: Location, ref: Ref = "latest", *, keep_hyperparameters: bool | None = None, source: Source = None
    ) -> str | None:
        """Writes the run's pointer files into `ModelCheckpoint`'s `dirpath`.

        Returns the value for `trainer.fit(ckpt_path=...)`: the newest, or None for an empty run.
        `keep_hyperparameters` is that of `Run.resume`, for whichever checkpoint `fit` is then given. A `ref` of
        another run, or a `source`, forks from that step as `Run.resume` does.
        """
        self._resume.keep_hyperparameters = keep_hyperparameters
        return (self._shards or self._resume).write_pointers(dirpath, ref, source)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Stores the checkpoint as a step, with the logged metrics, and writes a pointer to it at `path`."""
        refuse_storage_options(storage_options)
        data, left_out = as_data(checkpoint)
        if self._has_saved or not left_out:  # A first save is refused at once. A later one must not cost the step.
            self._index.save(path, checkpoint, {"checkpoint": data})
            self._has_saved = True
        if left_out:
            outcome = f"step {self._index.step} is saved, but" if self._has_saved else "cannot save:"
            raise UsageError(
                f"{outcome} the hyper-parameters {left_out!r} are not data, so the module could not be built again "
                f"from a checkpoint. Pass names or numbers instead, or call save_hyperparameters(ignore={left_out!r}) "
                "and give them yourself"
            )

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Loads the checkpoint that a pointer names: on the CPU and without pickle, whatever the arguments say."""
        step = self._resume.load(path)
        if step.checkpoint is None:
            raise UsageError(
                f"{os.fspath(path)!r} points to a strategy's own files; give CasckptIO that strategy=, "
                f"or get them with `casckpt restore {os.fspath(self._run.path)} {step.ref} FOLDER`"
            )
        retune_after_loading(step.intent, step.built_with)
        return step.checkpoint

    def remove_checkpoint(self, path: Location) -> None:
        """Removes a pointer and its checkpoint. The space is freed with the next save, or by `teardown`."""
        self._index.remove(path)

    def teardown(self) -> None:
        """Waits until saves are on disk and pushed. Lightning calls it whenever `fit` or another stage ends."""
        exit_as_terminated()
        self._index.close()

"""What `CasckptIO` needs of Lightning's Trainer, which tells its plugins nothing of itself."""

import importlib
import signal
import sys
import types
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from casckpt._state.hyperparameters import Intent
from casckpt.integrations._retuning import BuiltWith, Optimizers, Retuning

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_KEEPS_THE_NEWEST = (None, "step", "global_step", "epoch")
"""The values of a `ModelCheckpoint`'s `monitor` that rate nothing."""


def in_both_packages(module: str, name: str) -> type:
    """Returns a subclass of that class in both of Lightning's packages, as each one's Trainer takes only its own."""
    classes = []
    for package in _PACKAGES:
        with suppress(ImportError):
            classes.append(getattr(importlib.import_module(f"{package}.{module}"), name))
    if not classes:
        raise ModuleNotFoundError("CasckptIO needs the lightning or the pytorch-lightning package", name="lightning")
    return types.new_class(name, tuple(classes))


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback
else:
    Callback = in_both_packages("callbacks", "Callback")


def calling_trainer() -> Any:
    """Returns the Trainer whose method this thread is in, or None."""
    modules = [f"{package}.trainer.trainer" for package in _PACKAGES]
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_globals.get("__name__") in modules and "self" in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def is_fitting(trainer: Any) -> bool:
    return trainer is not None and trainer.state.fn == "fit"


def logged_metrics(trainer: Any) -> dict[str, Any]:
    """Returns the last value of each logged metric, without those of a validation of earlier weights."""
    if trainer is None:
        return {}
    # `trainer.callback_metrics` may reduce over the ranks, and only one of them is here.
    metrics = trainer._logger_connector._callback_metrics
    results = () if _has_just_validated(trainer) else trainer.fit_loop.epoch_loop.val_loop._results.values()
    stale = {result.meta.name + suffix for result in results for suffix in ("", "_epoch")}
    return {name: value for name, value in metrics.items() if str(name).partition("/dataloader_idx_")[0] not in stale}


def _has_just_validated(trainer: Any) -> bool:
    is_end_of_epoch = trainer.lightning_module._current_fx_name == "on_train_epoch_end" and trainer.is_last_batch
    # It has no `val_check_interval` if that was given as a duration.
    validates_then = getattr(trainer, "val_check_interval", None) == 1 and trainer.check_val_every_n_epoch == 1
    return bool(trainer.validating or (is_end_of_epoch and validates_then))


def rating_callback(trainer: Any) -> Any:
    """Returns the first `ModelCheckpoint` that keeps the best checkpoints by a metric, or None."""
    for callback in trainer.checkpoint_callbacks if trainer else ():
        if hasattr(callback, "best_model_score") and callback.save_top_k and callback.monitor not in _KEEPS_THE_NEWEST:
            return callback
    return None


def built_with(trainer: Any) -> BuiltWith:
    """Returns what the Trainer's optimizers were built with."""
    if trainer is None:
        return {}
    # A save for an exception, such as the refusal of an edit, holds the checkpoint's values still.
    waiting = next((each for each in trainer.callbacks if isinstance(each, _Retuner)), None)
    return waiting.saved if waiting else Optimizers(trainer.optimizers, trainer.lr_scheduler_configs).built_with()


def retune_after_loading(intent: Intent, saved: BuiltWith) -> None:
    """Has the script's edits to its hyperparameters applied or refused, once `fit` has loaded this checkpoint."""
    if is_fitting(trainer := calling_trainer()):
        retuner = _Retuner(intent, saved)
        trainer.callbacks = [*(each for each in trainer.callbacks if not isinstance(each, _Retuner)), retuner]
        if trainer.strategy.restore_checkpoint_after_setup:
            retuner.on_fit_start(trainer, None)


class _Retuner(Callback):
    """Looks at the optimizers before and after a checkpoint is loaded into them, and then leaves the Trainer."""

    def __init__(self, intent: Intent, saved: BuiltWith) -> None:
        self._intent = intent
        self.saved = saved

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        optimizers = Optimizers(trainer.optimizers, trainer.lr_scheduler_configs)
        optimizers.note()
        self._retuning = Retuning(optimizers)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._retuning.finish(self._intent, self.saved)
        self.on_fit_end(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


def exit_as_terminated() -> None:
    """Gives the exit that is under way after SIGTERM the signal's code. Lightning's is 0, as if training had ended."""
    trainer, error = calling_trainer(), sys.exc_info()[1]
    if trainer is not None and trainer.received_sigterm and isinstance(error, SystemExit) and error.code is None:
        has_own_handler = callable(trainer._signal_connector._original_handlers.get(signal.SIGTERM))
        if not has_own_handler:
            error.code = 128 + signal.SIGTERM

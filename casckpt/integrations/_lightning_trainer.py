"""What `CasckptIO` needs of Lightning's Trainer, which tells its plugins nothing of itself."""

import importlib
import signal
import sys
import types
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from casckpt._state.hyperparameters import Intent
from casckpt.integrations._retuning import Record, Retuning, Tuned

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def in_both_packages(module: str, name: str) -> type:
    """Lightning comes under two package names, and each one's Trainer takes only subclasses of its own classes."""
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
    """The Trainer whose method this thread is in, or None."""
    modules = [f"{package}.trainer.trainer" for package in _PACKAGES]
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_globals.get("__name__") in modules and "self" in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def is_fitting(trainer: Any) -> bool:
    return trainer is not None and trainer.state.fn == "fit"


def _tuned(trainer: Any) -> Tuned:
    return Tuned(trainer.optimizers, trainer.lr_scheduler_configs)


def record_of(trainer: Any) -> Record:
    """What the Trainer's optimizers were built with."""
    if trainer is None:
        return {}
    # A save for an exception, such as the refusal of an edit, holds the checkpoint's values still.
    waiting = next((each for each in trainer.callbacks if isinstance(each, Retuner)), None)
    return waiting.saved if waiting else _tuned(trainer).record()


class Retuner(Callback):
    """Joins a Trainer that is about to load a checkpoint, and leaves once the script's edits have been seen to."""

    def __init__(self, intent: Intent, saved: Record) -> None:
        self._intent, self.saved = intent, saved

    def join(self, trainer: Any) -> None:
        trainer.callbacks = [*(each for each in trainer.callbacks if not isinstance(each, Retuner)), self]
        if trainer.strategy.restore_checkpoint_after_setup:
            self.on_fit_start(trainer, None)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        tuned = _tuned(trainer)
        tuned.note()
        self._retuning = Retuning(tuned)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._retuning.finish(self._intent, self.saved)
        self._leave(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._leave(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


def exit_as_terminated(trainer: Any, error: BaseException | None) -> None:
    """Lightning answers SIGTERM with exit code 0, as if training had finished. This makes it the signal's own."""
    if trainer is not None and trainer.received_sigterm and isinstance(error, SystemExit) and error.code is None:
        has_own_handler = callable(trainer._signal_connector._original_handlers.get(signal.SIGTERM))
        if not has_own_handler:
            error.code = 128 + signal.SIGTERM

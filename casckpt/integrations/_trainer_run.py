"""`TrainerRun`: the run behind the callback for Transformers' Trainer, and behind the plugin for Lightning."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from casckpt._base.clock import clock
from casckpt._base.events import OnEvent, checked_callback
from casckpt._base.units import parse_duration
from casckpt._format.precision import Precision, parse_precision
from casckpt._format.record import Best
from casckpt._run.cadence import Every
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.push.remote import Location, Remotes, as_remotes
from casckpt._run.reading import RunReader
from casckpt._run.schedule import Schedule
from casckpt._run.state import TrainingState
from casckpt._state import plain_config
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._store.history.retention import Keep
from casckpt.integrations._missing_items import serve_missing_items
from casckpt.integrations._nodes import Files, Nodes


class TrainerRun:
    """Opens a run when it is first needed: once in each process, and again after it has been closed.

    A trainer may train several times, and may fork or spawn in between. The arguments are `Run`'s.
    """

    def __init__(
        self,
        path: Location,
        name: str,
        *,
        keep: Keep | None,
        remotes: Remotes,
        precision: Precision,
        on_event: OnEvent | None,
        background: bool,
        every: Every = None,
        time_limit: float | str | timedelta | None = None,
        config: Any = None,
    ) -> None:
        self.path, self.name = path, name
        self.keep = keep
        self.remotes = as_remotes(remotes)
        self.on_event = checked_callback(on_event)
        self.nodes = Nodes()
        """The nodes whose leaders open the run together."""
        self.times_opened = 0
        self._precision = parse_precision(precision)
        self._background = background
        self._every, self._config = every, config
        self._deadline = None if time_limit is None else clock.monotonic() + parse_duration(time_limit, "time_limit")
        self._open: dict[int, TrainingState] = {}
        """By process."""
        serve_missing_items({})  # An earlier training may have ended in an error, and this one may write its folders.

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}

    def open(self) -> TrainingState:
        """Opens the run with the time that is left, unless this process has it open."""
        if os.getpid() not in self._open:
            time_left = None if self._deadline is None else max(self._deadline - clock.monotonic(), 0.001)
            checkpointer = Checkpointer(
                self.path,
                self.name,
                keep=self.keep,
                remotes=self.remotes,
                schedule=Schedule(self._every, time_left),
                config=plain_config(self._config),
                group=self.nodes.group,
                on_event=self.on_event,
            )
            self._open[os.getpid()] = TrainingState(checkpointer, self._precision, background=self._background)
            self.times_opened += 1
        return self._open[os.getpid()]

    def release(self) -> Checkpointer | None:
        """Returns the checkpointer that this process has open, if any, for the caller to close."""
        state = self._open.pop(os.getpid(), None)
        return state.checkpointer if state else None

    @property
    def checkpointer(self) -> Checkpointer:
        return self.open().checkpointer

    @property
    def reader(self) -> RunReader:
        return self.checkpointer.reader

    def save(
        self,
        step: int,
        state: dict[str, Any],
        files: Files | None,
        metrics: Mapping[str, Any],
        rule: Best | None,
        *,
        is_best: bool,
        tags: Iterable[str] = (),
    ) -> None:
        """Saves a step with those metrics that are single numbers. `is_best` is the trainer's verdict, by `rule`."""
        values = {
            name: value.item() if torch.is_tensor(value) and value.numel() == 1 else value
            for name, value in metrics.items()
        }
        numbers = {name: value for name, value in values.items() if isinstance(name, str) and isinstance(value, Real)}
        self.checkpointer.trainer_best = rule
        self.open().save(step, state, metrics=numbers, tags=[*tags, TRAINERS_BEST] if is_best else tags, files=files)

    def serve_missing_items(self, folders: dict[Path, list[str]], source: str | None) -> None:
        """Has DCP find what these folders lack: in the store `source` that a fork starts from, or else in the run's."""
        if self.nodes.files.elsewhere:
            serve_missing_items(folders, source or self.path, [] if source else self.remotes)

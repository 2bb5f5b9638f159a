"""Saves and restores the position of a loader that Accelerate has prepared.

With `use_stateful_dataloader` it knows its own. Any other is made to count its batches, and finds its place again by
drawing the same order and reading up to there.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from casckpt._state.adapter import Stateful, Unsupported

_EPOCH = "_accelerate"
"""The key under which a loader's state holds what Accelerate keeps beside torchdata's."""


@dataclass
class _LoaderPass:
    """One pass of a loader over its data."""

    start: list[torch.Tensor | None]
    """The states of its `_generators` before it drew its order."""
    count: int = 0
    """How many batches it has given."""
    last_read: torch.Tensor | None = None
    """The state of torch's generator before the last of them, with which a dataset read one batch ahead."""
    is_open: bool = True
    follows_a_break: bool = False
    waiting: Iterator[Any] | None = None
    """The rest of a resumed pass, until the script asks for it."""


_passes: "WeakKeyDictionary[object, _LoaderPass]" = WeakKeyDictionary()
"""Each loader's latest pass, unless that has reached its end."""


def stateful(loader: Any) -> Stateful:
    """Describes a prepared loader."""
    return Stateful("loader", functools.partial(_state, loader), functools.partial(_restore, loader))


def count_batches(loader: Any) -> None:
    """Has the loader count its batches, from its next pass on."""
    if not _knows_position(loader) and not _is_counting(loader):
        kind: type = type(loader)
        # Accelerate hides the real class behind a property.
        vars(object)["__class__"].__set__(loader, _counting(kind))


def _knows_position(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def _is_counting(loader: Any) -> bool:
    return type(loader).__module__ == __name__


@functools.cache
def _counting(kind: Any) -> type:
    """Returns a subclass of the loader's class that counts its batches, and goes on with a resumed pass."""

    class Counting(kind):
        def __iter__(self) -> Iterator[Any]:
            current = _passes.get(self)
            if current and current.waiting:
                batches, current.waiting = current.waiting, None
                self.begin()
            else:
                start = [each.get_state() if each else None for each in _generators(self)]
                current = _passes[self] = _LoaderPass(start, follows_a_break=current is not None)
                batches = super().__iter__()
            try:
                while True:
                    before = torch.get_rng_state()
                    try:
                        batch = next(batches)
                    except StopIteration:
                        break
                    current.count += 1
                    current.last_read = before
                    yield batch
            finally:
                current.is_open = False
            if _passes.get(self) is current:
                del _passes[self]

        @property
        def worker_init_fn(self) -> Any:
            # Only code that makes a copy asks this, as `skip_first_batches` does. That script finds its own place.
            if (current := _passes.get(self)) and current.waiting:
                del _passes[self]
            return self.base_dataloader.worker_init_fn

        @worker_init_fn.setter
        def worker_init_fn(self, function: Any) -> None:
            self.base_dataloader.worker_init_fn = function

    return Counting


def _shuffling_generator(loader: Any) -> torch.Generator | None:
    generator = getattr(loader, "synchronized_generator", None) or getattr(loader.get_sampler(), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def _generators(loader: Any) -> list[torch.Generator | None]:
    """Returns the generators that the loader's order and its workers' seeds may come from."""
    return [torch.default_generator, _shuffling_generator(loader), loader.generator]


def _state(loader: Any) -> dict[str, Any]:
    """Returns the loader's epoch and its place in that, with torchdata's state if it has one."""
    # The loader of `skip_first_batches` runs in place of the prepared one.
    running = [each for each in loader.gradient_state.dataloader_references if each is not None]
    is_mid_epoch = any(each.dataset is loader.dataset and not each.end_of_dataloader for each in running)
    is_running = any(each is loader for each in running)
    if is_running and not loader.end_of_dataloader and not _knows_position(loader) and not _is_counting(loader):
        raise Unsupported(
            "this loader is within an epoch whose batches were not counted. Call run.resume(state) before the loop, "
            "or prepare it with DataLoaderConfiguration(use_stateful_dataloader=True)"
        )
    count_batches(loader)
    # A loader counts an epoch only once it is asked for the batch after the last.
    epoch = {"number": loader.iteration + (is_running and loader.end_of_dataloader), "generator": None}
    current = _passes.get(loader)
    # A script that has left passes unfinished before, as for a short evaluation, starts each from the beginning.
    if current and not loader.end_of_dataloader and (current.is_open or not current.follows_a_break):
        epoch["pass"] = {"start": current.start, "count": current.count, "last_read": current.last_read}
    elif not is_mid_epoch and (generator := _shuffling_generator(loader)):
        # Within an epoch the generator has already drawn that epoch's order, and could not draw it again.
        epoch["generator"] = generator.get_state()
    return {**(loader.state_dict() if _knows_position(loader) else {}), _EPOCH: epoch}


def _restore(loader: Any, state: dict[str, Any]) -> None:
    """Puts the loader at its saved place, so that its next pass goes on from there."""
    position = dict(state)
    epoch = position.pop(_EPOCH, None) or {}
    count_batches(loader)
    _passes.pop(loader, None)
    if epoch:
        loader.set_epoch(epoch["number"])
    if position and _knows_position(loader):
        loader.load_state_dict(position)
        # This starts its iterator, whose seed must be drawn before the global generators are restored.
        loader.base_dataloader.state_dict()
        # Or a save before its next batch would record the position that it had when it was made.
        loader.dl_state_dict = position
    elif "pass" in epoch and not _knows_position(loader):
        _passes[loader] = _replayed(loader, _LoaderPass(**epoch["pass"]))
    if epoch.get("generator") is not None and (generator := _shuffling_generator(loader)):
        generator.set_state(epoch["generator"])


def _replayed(loader: Any, saved: _LoaderPass) -> _LoaderPass:
    """Starts the saved pass again, and reads it up to where it was."""
    with torch.random.fork_rng(devices=[]):
        for generator, state in zip(_generators(loader), saved.start, strict=True):
            if generator and state is not None:
                generator.set_state(state)
        saved.waiting = super(type(loader), loader).__iter__()
        for number in range(1, saved.count + 1):
            if number == saved.count and saved.last_read is not None:
                torch.set_rng_state(saved.last_read)
            if next(saved.waiting, saved) is saved or loader.end_of_dataloader:
                raise Unsupported(f"it had given {saved.count} batches of its epoch, and now has no more than that")
    loader.end()  # It is not the accelerator's running loader until the script comes to it.
    return saved

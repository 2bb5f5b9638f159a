"""A `Run` whose steps are the entries of a trainer's folder, each under its own name."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._files import Scan
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import Blob, Contents, File
from casckpt._format.record import Record
from casckpt._run.resume import Resumer, Resumption
from casckpt._run.run import Run
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy, History
from casckpt._store.history.commit import Draft, clean_metrics
from casckpt._store.history.resolver import resolve
from casckpt._store.history.retention import best_rule
from casckpt._store.repo import chunks
from casckpt._store.repo.reader import Reader
from casckpt._watch.entries import Entry


class Stored(NamedTuple):
    """A step, with the means to read it."""

    record: Record
    contents: Contents
    reader: Reader

    @classmethod
    def of(cls, copy: Copy) -> "Stored":
        return cls(copy.repo.record(copy.name), copy.repo.contents(copy.name), Reader(*copy))

    @property
    def files(self) -> list[File]:
        """Relative to the trainer's folder. Empty where the step was saved otherwise, and does not tell its name."""
        contents = self.contents
        # `FolderRun` alone saves an empty tree without the random number generators.
        if contents.tree == {} and contents.rng is None:
            return contents.files
        if any(file.path == TRAINER_STATE for file in contents.files):
            name = f"checkpoint-{self.record.step}"
            return [dataclasses.replace(file, path=f"{name}/{file.path}") for file in contents.files]
        return contents.files if contents.tree is None and len(contents.files) == 1 else []

    def files_of(self, name: str) -> list[File]:
        return [file for file in self.files if file.path.partition("/")[0] == name]

    def has(self, entry: Entry) -> bool:
        """Whether each file that is in the entry now has the same bytes here. The entry may have lost some."""
        own = {file.path: file for file in self.files_of(entry.name)}
        if not own or not isinstance(scanned := entry.scanned, Scan):
            return False
        is_same = all(file.path in own and _is_same(file, own[file.path]) for file in scanned.files if file.rest)
        scanned.check_unchanged()
        return is_same

    def read_back(self, name: str) -> None:
        """Raises unless all of that entry decodes, and passes its hashes."""
        for _ in self.reader.stream(Contents(files=self.files_of(name)).blobs()):
            pass


def _is_same(scanned: File, stored: File) -> bool:
    def is_same_blob(new: Blob, old: Blob) -> bool:
        read = new.read
        assert read
        if new.size != old.size or not old.ids:
            return new.size == old.size and bytes(read(0, new.size)) == old.stored
        return all(chunks.chunk_id(read(offset, size)) == wanted for wanted, offset, size in old.chunks())

    new, old = (Contents(files=[file]).blobs() for file in (scanned, stored))
    is_laid_out_alike = [span.offset for span in scanned.spans] == [span.offset for span in stored.spans]
    return is_laid_out_alike and len(new) == len(old) and all(map(is_same_blob, new, old))


@dataclasses.dataclass
class _FolderResumption(Resumption):
    """Restores no state, and hands the chosen step to `take`, which may reject it as damaged."""

    take: Callable[[Stored], None]

    def plan(self, contents: Contents) -> None:
        super().plan(Contents({}, contents.files))

    def fetch(self, copy: Copy) -> None:
        self.take(Stored.of(copy))
        super().fetch(copy)


class FolderRun(Run):
    rotated_out: frozenset[int] = frozenset()
    """The steps that its own saves have made the rules give up."""

    @property
    def folders(self) -> list[str]:
        """The store's own, and then those of the remotes."""
        return self._folders

    def begin(self, take: Callable[[Stored], None], *, offline: bool) -> None:
        """Goes on from the newest step that `take` accepts, if there is any, as `resume` does."""
        name, saver = self._name, self._saver
        asked = _FolderResumption({}, name, "latest", None, None, None, offline, False, saver, self._team, take)
        Resumer(asked, self._finder, best_rule(self._keep), asked).resume()
        self._finder.close()

    def store(self, step: int, files: Scan, metrics: dict[str, float], tags: list[str], suspect: str | None) -> Stored:
        """Returns once the step is on disk and the store is rotated. The pushes go on in the background."""
        contents, metrics = Contents({}, files.files), clean_metrics(metrics)
        draft = Draft(step, contents, metrics, tags, files, self._precision, suspect=suspect)
        before = {checkpoint.step for checkpoint in self._history().checkpoints}
        self._saver.save(draft, final=False, sharded=False)
        own, history = self._saver.own, self._history()
        self.rotated_out = (self.rotated_out | before) - {checkpoint.step for checkpoint in history.checkpoints}
        if not (checkpoint := own and history.with_id((own.sequence, own.author))):
            raise NotFoundError(f"step {step} was removed from {self.folders[0]} as soon as it was saved")
        return Stored.of(checkpoint.open()[0])

    def local(self, step: int) -> Stored | None:
        with suppress(NotFoundError, DamagedError):
            return Stored.of(resolve(self._history(), str(step)).open()[0])
        return None

    def pull(self, ref: str) -> Stored:
        """The step in the local store, into which it is copied if only a remote has it."""
        local = self._saver.repo

        def copy_here(history: History, checkpoint: Checkpoint) -> Stored:
            if all(copy.repo is not local for copy in checkpoint.copies):
                copy_checkpoints([checkpoint], local, pulling=True)
            return Stored.of((self._history().with_id(checkpoint.id) or checkpoint).open()[0])

        return self._read(ref, copy_here)

    def _history(self) -> History:
        return History.listed(self._saver.repo, self._name)

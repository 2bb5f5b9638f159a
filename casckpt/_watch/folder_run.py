"""A run whose steps are images of a trainer's folder, and the note of which was the last of that very folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from posixpath import basename
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError
from casckpt._files import Scan, naming
from casckpt._files.scanning import is_same_file
from casckpt._files.trainers import TRAINER_STATE, Facts
from casckpt._format.contents import Blob, Contents, File, LiveBlob
from casckpt._format.names import short_hash
from casckpt._format.record import Record
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.finder import Finder
from casckpt._run.resume import ResumeRequest
from casckpt._run.snapshot import Snapshot
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.commit import Draft, Lineage, clean_metrics
from casckpt._store.history.history import History
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.writer import WriteSession
from casckpt._watch.folder import Entry


class Label(NamedTuple):
    step: int
    checkpoint: str
    facts: dict[str, Facts]  # Of the new entries that look like checkpoints.
    is_lost: bool = False  # The latest step's checkpoint has gone, and there is no other.
    went_back: bool = False


class Stored(NamedTuple):
    record: Record
    files: dict[str, File]  # By their paths in the folder. Empty if it was saved otherwise, and does not tell those.
    checkpoint: str
    is_image: bool
    reader: ChunkReader

    @classmethod
    def of(cls, copy: Copy) -> "Stored":
        record, contents = copy.repo.record(copy.name), copy.repo.contents(copy.name)
        files, is_image = contents.files, naming.is_image(contents.files)
        if contents.tree != {} or contents.rng is not None:  # Only a watcher saves an empty tree with no generators.
            if any(file.path == TRAINER_STATE for file in files):
                files = [replace(file, path=f"checkpoint-{record.step}/{file.path}") for file in files]
            elif contents.tree is not None or len(files) > 1:
                files = []
        own = [] if is_image else [file for file in files if naming.number_of_save(file.path) == record.step] or files
        checkpoint = files[0].path if is_image else naming.unit_of(max(own, key=lambda f: f.size).path) if own else ""
        return cls(record, {file.path: file for file in files}, checkpoint, is_image, ChunkReader([copy]))

    @property
    def own_files(self) -> list[File]:
        return [file for path, file in self.files.items() if file.rest and f"{path}/".startswith(f"{self.checkpoint}/")]

    def has(self, file: File[LiveBlob]) -> bool:
        return file.path in self.files and is_same_file(file, self.files[file.path], chunks.chunk_id)

    def read_back(self, paths: Iterable[str]) -> None:
        """Raises unless those of the files that it has decode, and pass their hashes."""
        for _ in self.reader.stream(Contents(files=[self.files[path] for path in paths if path in self.files]).blobs()):
            pass


class _Target:
    """Restores no state, and hands the chosen step to `take`, which may reject it as damaged."""

    def __init__(self, request: ResumeRequest, finder: Finder, take: Callable[[Stored], None]) -> None:
        self.request, self._finder, self._take = request, finder, take
        self.restored: Contents | None = None

    def plan(self, contents: Contents) -> None:
        self._files = Contents({}, contents.files)

    def missing_extents(self) -> list[Any]:
        return []

    needed_blobs = missing_extents

    def fetch(self, copy: Copy, disk: Any = None) -> None:
        self._take(Stored.of(copy)._replace(reader=self._finder.reader(copy, disk)))

    def apply(self) -> None:
        self.restored = self._files


class _ImageDraft(Draft):
    def store(self, bases: Bases, writer: WriteSession) -> Contents:
        """Its unchanged files are stored already, so nothing else would look at their chunks."""
        reused = [chunk for blob in self.contents.blobs() if isinstance(blob, Blob) for chunk in blob.ids]
        chunks.scrub(writer.repo, reused)
        if not all(map(writer.repo.index.held, reused)):
            raise DamagedError("a file of the step before is damaged, or was removed")
        return super().store(bases, writer)


def _mark_of(files: Iterable[File[Any]]) -> str:
    return short_hash([(file.path, file.mtime, file.size) for file in files], 16)


class FolderRun:
    def __init__(self, checkpointer: Checkpointer, folder: str, precision: dict[str, str]) -> None:
        self.checkpointer, self.precision, self._folder = checkpointer, precision, folder
        self.place = checkpointer.repo.backend.folder
        self._history, self.note = History(checkpointer.run), set[str]()
        with suppress(CasckptError):
            self.note = set(checkpointer.repo.get(self._note_name()).decode("ascii", "ignore").split())

    def begin(self, take: Callable[[Stored], None], *, only_watches: bool) -> None:
        """Goes on from the newest step that `take` accepts. With `only_watches`, no silent remote or NaN stops it."""
        request = ResumeRequest(self.checkpointer.run, offline=only_watches, takes_suspect=only_watches)
        self.checkpointer.finder.other_places.append(os.path.abspath(self._folder))
        self.checkpointer.resume(lambda: _Target(request, self.checkpointer.finder, take))

    def store(self, label: Label, files: dict[str, File], scan: Scan, last: Stored | None, interim: bool) -> Stored:
        """Returns once the step is on disk and the store is rotated. The pushes go on in the background."""
        ordered = sorted(files.values(), key=lambda file: file.path != label.checkpoint)
        metrics = clean_metrics(
            {name: value for facts in label.facts.values() for name, value in facts.metrics.items()}
        )
        tags = [TRAINERS_BEST] if any(facts.best == basename(path) for path, facts in label.facts.items()) else []
        if last and last.record.step == label.step and all(files.get(own.path) == own for own in last.own_files):
            self.checkpointer.repo.refresh(packs=False, run=self.checkpointer.run)
            tags += [tag for tag, tagged in self._listed().tags.items() if tagged.sequence == last.record.sequence]
        draft = _ImageDraft(label.step, Contents({}, ordered), metrics, tags, scan, self.precision, interim=interim)
        self.write_note([*self.note, _mark_of(ordered)])
        # A remote's objection does not stop the watching. It comes again from `close`.
        refusal, keep = self.checkpointer.save(lambda: Snapshot(draft)), self.checkpointer.keep
        if isinstance(refusal, MisnamedMetricError) and keep:  # noqa: SIM102
            if not any(keep.best in checkpoint.metrics for checkpoint in self._listed().checkpoints):
                raise refusal
        if not (checkpoint := self._listed().with_id(draft.id)):
            raise NotFoundError(f"step {label.step} was removed from {self.checkpointer.repo.url} as it was saved")
        return Stored.of(checkpoint.open()[0])

    def set_aside(self, files: list[File[LiveBlob]], scan: Scan) -> str:
        """Stores files in a run of their own, which is neither rotated nor pushed. Returns their ref."""
        history = History.listed(repo := self.checkpointer.repo, f"{self.checkpointer.run}-replaced")
        step = max((checkpoint.step for checkpoint in history.checkpoints), default=0) + 1
        draft = Draft(step, Contents(files=[replace(file, mtime=None) for file in files]), files=scan)
        Lineage(history, next(iter(history.heads), None)).commit(repo, draft, partial(draft.store, Bases(True)))
        return f"{history.run}:{step}"

    def local(self, step: int | None) -> Iterator[Stored]:
        return (Stored.of(checkpoint.open()[0]) for checkpoint in self._listed().line if checkpoint.step == step)

    def was_taken_here(self, stored: Stored) -> bool:
        """Whether the last image that was taken of this folder, or put into it, is that step or a later one."""
        is_later = max(self.note, default="") > f"~{stored.record.sequence:020}"
        return is_later or _mark_of(stored.files.values()) in self.note

    def is_on_a_remote(self, stored: Stored) -> bool:
        names = (name for view in self.checkpointer.finder.views.values() for name in view.manifests.values())
        return any((name.sequence, name.author) == (stored.record.sequence, stored.record.author) for name in names)

    def is_noted(self, path: str, entry: Entry) -> bool:
        return short_hash((path, entry.version), 16) in self.note

    def note_image(self, stored: Stored, entries: Mapping[str, Entry]) -> None:
        same = (path for path in stored.files if path in entries and not entries[path].is_fresh)
        marks = [short_hash((path, entries[path].version), 16) for path in same]
        self.write_note([f"~{stored.record.sequence:020}", _mark_of(stored.files.values()), *marks])

    def write_note(self, marks: list[str]) -> None:
        self.note = set(marks)
        with suppress(CasckptError):  # A full disk must not keep a run from resuming.
            self.checkpointer.repo.backend.put(self._note_name(), [" ".join(marks).encode()])

    def _note_name(self) -> str:
        inode = os.stat(self._folder).st_ino if os.path.isdir(self._folder) else 0
        return f"folders/{short_hash((self.checkpointer.run, os.path.realpath(self._folder), inode), 16)}.note"

    def _listed(self) -> History:
        self._history = self._history.updated(self.checkpointer.repo)
        return self._history

"""Stores images of a trainer's folder as the steps of a run, and reads them back."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from posixpath import basename
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, warn
from casckpt._files import Scan, naming
from casckpt._files.images import is_same_file
from casckpt._files.trainers import TRAINER_STATE, CheckpointFacts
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
from casckpt._watch.folder import FolderEntry


class ImageLabel(NamedTuple):
    """The step that an image is saved as, and the file or folder in it that is its checkpoint."""

    step: int
    checkpoint: str
    facts: dict[str, CheckpointFacts]  # Of the new entries that look like checkpoints.
    is_lost: bool = False  # The latest step's checkpoint has gone, and there is no other.
    went_back: bool = False  # The checkpoint states a step below the latest.


class StoredImage(NamedTuple):
    """A stored step as a state of the folder. One that an earlier release or `casckpt save` made may serve too."""

    record: Record
    files: dict[str, File]  # By their paths in the folder. It is empty if the step does not tell those.
    checkpoint: str
    is_image: bool
    reader: ChunkReader

    @classmethod
    def of(cls, copy: Copy) -> "StoredImage":
        record, contents = copy.repo.record(copy.name), copy.repo.contents(copy.name)
        files, is_image = contents.files, naming.is_image(contents.files)
        if contents.tree != {} or contents.rng is not None:  # Only a watcher saves an empty tree with no generators.
            if any(file.path == TRAINER_STATE for file in files):
                files = [replace(file, path=f"checkpoint-{record.step}/{file.path}") for file in files]
            elif contents.tree is not None or len(files) > 1:
                files = []
        checkpoint = files[0].path if files else ""
        if files and not is_image:
            own = [file for file in files if naming.number_of_save(file.path) == record.step] or files
            checkpoint = naming.save_of(max(own, key=lambda file: file.size).path)
        return cls(record, {file.path: file for file in files}, checkpoint, is_image, ChunkReader([copy]))

    @property
    def checkpoint_files(self) -> list[File]:
        return [file for path, file in self.files.items() if file.rest and f"{path}/".startswith(f"{self.checkpoint}/")]

    def has(self, file: File[LiveBlob]) -> bool:
        return file.path in self.files and is_same_file(file, self.files[file.path], chunks.chunk_id)

    def read_back(self, paths: Iterable[str]) -> None:
        """Raises unless those of the files that it has decode, and pass their hashes."""
        for _ in self.reader.stream(Contents(files=[self.files[path] for path in paths if path in self.files]).blobs()):
            pass


class _ImageTarget:
    """The target of a resume. It restores nothing, but hands the step to `take`, which may reject it as damaged."""

    def __init__(self, request: ResumeRequest, finder: Finder, take: Callable[[StoredImage], None]) -> None:
        self.request, self._finder, self._take = request, finder, take
        self.restored: Contents | None = None

    def plan(self, contents: Contents) -> None:
        self._files = Contents({}, contents.files)

    def missing_extents(self) -> list[Any]:
        return []

    needed_blobs = missing_extents

    def fetch(self, copy: Copy, disk: Any = None) -> None:
        self._take(StoredImage.of(copy)._replace(reader=self._finder.reader(copy, disk)))

    def apply(self) -> None:
        self.restored = self._files


class _ImageDraft(Draft):
    def store(self, bases: Bases, writer: WriteSession) -> Contents:
        """First checks the chunks of the unchanged files. They are stored already, so nothing else looks at them."""
        reused = [chunk for blob in self.contents.blobs() if isinstance(blob, Blob) for chunk in blob.ids]
        chunks.scrub(writer.repo, reused)
        if not all(map(writer.repo.index.held, reused)):
            raise DamagedError("a file of the step before is damaged, or was removed")
        return super().store(bases, writer)


def _hash_of_image(files: Iterable[File[Any]]) -> str:
    return short_hash([(file.path, file.mtime, file.size) for file in files], 16)


class FolderRun:
    """The run that holds a folder's images.

    A note in the local store says which image was last taken of this very folder, or put into it. It is a set of
    words: the image's sequence number after a `~`, its hash, and a hash of the version of each file that is in it.
    """

    def __init__(self, checkpointer: Checkpointer, folder: str, precision: dict[str, str]) -> None:
        self.checkpointer, self.precision, self._folder = checkpointer, precision, folder
        self.store_folder = checkpointer.repo.backend.folder
        self._history = History(checkpointer.run)
        self.note: set[str] = set()
        with suppress(CasckptError):
            self.note = set(checkpointer.repo.get(self._note_name()).decode("ascii", "ignore").split())

    def begin(self, take: Callable[[StoredImage], None], *, only_watches: bool) -> None:
        """Goes on from the newest step that `take` accepts. With `only_watches`, no silent remote or NaN stops it."""
        request = ResumeRequest(self.checkpointer.run, offline=only_watches, takes_suspect=only_watches)
        self.checkpointer.finder.other_places.append(os.path.abspath(self._folder))
        self.checkpointer.resume(lambda: _ImageTarget(request, self.checkpointer.finder, take))

    def store(
        self, label: ImageLabel, files: dict[str, File], scan: Scan, last: StoredImage | None, interim: bool
    ) -> StoredImage:
        """Saves an image, and returns once the store is rotated. The pushes go on in the background."""
        ordered = sorted(files.values(), key=lambda file: file.path != label.checkpoint)
        metrics = {name: value for facts in label.facts.values() for name, value in facts.metrics.items()}
        tags = self._tags(label, files, last)
        contents = Contents({}, ordered)
        draft = _ImageDraft(label.step, contents, clean_metrics(metrics), tags, scan, self.precision, interim=interim)
        self.write_note([*self.note, _hash_of_image(ordered)])
        # A remote's objection does not stop the watching. It comes again from `close`.
        refusal = self.checkpointer.save(lambda: Snapshot(draft))
        history, keep = self._listed(), self.checkpointer.keep
        is_misnamed = isinstance(refusal, MisnamedMetricError)
        if refusal and is_misnamed and keep and not any(keep.best in each.metrics for each in history.checkpoints):
            raise refusal
        if not (checkpoint := history.with_id(draft.id)):
            raise NotFoundError(f"step {label.step} was removed from {self.checkpointer.repo.url} as it was saved")
        return StoredImage.of(checkpoint.open()[0])

    def _tags(self, label: ImageLabel, files: dict[str, File], last: StoredImage | None) -> list[str]:
        tags, keep = set[str](), self.checkpointer.keep
        for path, facts in label.facts.items():
            if facts.best == basename(path):
                tags.add(TRAINERS_BEST)
            # A later `gc` may ask for the best step too, unless the run has a policy that does not.
            if facts.problem and (not keep or keep.best):
                tags.add(tag := f"unread-metrics-{label.step}")
                warn(f"step {label.step} may be the best, so it is kept under the tag {tag!r}: {facts.problem}")
            elif facts.problem:
                warn(f"step {label.step} has no metrics: {facts.problem}")
        if last and last.record.step == label.step and all(files.get(f.path) == f for f in last.checkpoint_files):
            # The same checkpoint is saved again, so its tags move on to this image.
            self.checkpointer.repo.refresh(packs=False, run=self.checkpointer.run)
            tags.update(tag for tag, tagged in self._listed().tags.items() if tagged.sequence == last.record.sequence)
        return sorted(tags)

    def set_aside(self, files: list[File[LiveBlob]], scan: Scan) -> str:
        """Stores files in a run of their own, which is neither rotated nor pushed. Returns their ref."""
        repo = self.checkpointer.repo
        history = History.listed(repo, f"{self.checkpointer.run}-replaced")
        step = max((checkpoint.step for checkpoint in history.checkpoints), default=0) + 1
        draft = Draft(step, Contents(files=[replace(file, mtime=None) for file in files]), files=scan)
        Lineage(history, next(iter(history.heads), None)).commit(repo, draft, partial(draft.store, Bases(True)))
        return f"{history.run}:{step}"

    def local_images(self, step: int | None) -> Iterator[StoredImage]:
        return (StoredImage.of(checkpoint.open()[0]) for checkpoint in self._listed().line if checkpoint.step == step)

    def is_on_a_remote(self, image: StoredImage) -> bool:
        names = (name for view in self.checkpointer.finder.views.values() for name in view.manifests.values())
        return any((name.sequence, name.author) == (image.record.sequence, image.record.author) for name in names)

    def was_taken_here(self, image: StoredImage) -> bool:
        """Returns whether the note is of that image, or of a later one."""
        is_later = max(self.note, default="") > f"~{image.record.sequence:020}"
        return is_later or _hash_of_image(image.files.values()) in self.note

    def is_noted(self, path: str, entry: FolderEntry) -> bool:
        """Returns whether the entry is unchanged since the image that the note is of."""
        return short_hash((path, entry.version), 16) in self.note

    def note_image(self, image: StoredImage, entries: Mapping[str, FolderEntry]) -> None:
        same = (path for path in image.files if path in entries and not entries[path].is_new)
        versions = [short_hash((path, entries[path].version), 16) for path in same]
        self.write_note([f"~{image.record.sequence:020}", _hash_of_image(image.files.values()), *versions])

    def write_note(self, words: list[str]) -> None:
        self.note = set(words)
        with suppress(CasckptError):  # A full disk must not keep a run from resuming.
            self.checkpointer.repo.backend.put(self._note_name(), [" ".join(words).encode()])

    def _note_name(self) -> str:
        inode = os.stat(self._folder).st_ino if os.path.isdir(self._folder) else 0
        return f"folders/{short_hash((self.checkpointer.run, os.path.realpath(self._folder), inode), 16)}.note"

    def _listed(self) -> History:
        self._history = self._history.updated(self.checkpointer.repo)
        return self._history

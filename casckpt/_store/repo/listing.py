"""What a store holds, as one ordered listing showed it, with this process's own changes since."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, TypeVar

from casckpt._backends.base import TEMPORARY_SUFFIX
from casckpt._format import names
from casckpt._format.log import SegmentName
from casckpt._format.names import ManifestName, RenameNotice
from casckpt._format.score import ScoreName
from casckpt._format.side import parse_side_name
from casckpt._format.tag import MarkName
from casckpt._format.tombstone import Tombstone

StepObject = ManifestName | MarkName | ScoreName
"""An object that belongs to one checkpoint."""
N = TypeVar("N")

LONG_HISTORY = 64
"""The number of manifests from which on a store has a summary and watches, and its collection may wait."""
_CHANGES_REMEMBERED = 16


@dataclass(frozen=True, eq=False)
class Listing:
    """The names of a store's objects, by path, but for the packs, which are in the `Index`. It is never changed."""

    manifests: dict[str, ManifestName] = field(default_factory=dict)
    side: dict[str, MarkName | ScoreName] = field(default_factory=dict)
    """The tag marks, scores and claims, and the scores whose put has not finished."""
    side_by_step: dict[tuple[str, int], frozenset[MarkName | ScoreName]] = field(default_factory=dict)
    segments: dict[str, SegmentName] = field(default_factory=dict)
    headers: frozenset[str] = frozenset()
    """The runs that have a header."""
    renames: frozenset[RenameNotice] = frozenset()
    covers_all_runs: bool = False
    """Whether the last listing of steps was of the whole store."""
    has_current_packs: bool = False
    """Whether the packs have been listed since the manifests were."""
    tombstones: dict[str, Tombstone] = field(default_factory=dict)
    temporary_files: set[str] = field(default_factory=set)
    """The puts that had not finished when they were listed."""
    other_leases: Sequence[str] = ()
    """The leases and heartbeats of other writers."""
    wrote_alone: bool = False
    """Whether the last thing that happened was a write, whose listings showed no other writer."""
    version: object = field(default_factory=object)
    """It is replaced whenever a manifest or a side object has come or gone."""
    recent_changes: tuple[tuple[object, Sequence[StepObject]], ...] = ()
    """The versions before, newest first, each with the objects that came or went just after it."""

    @property
    def is_long(self) -> bool:
        return len(self.manifests) >= LONG_HISTORY

    def beside(self, manifest: ManifestName) -> list[MarkName | ScoreName]:
        """Returns the manifest's side objects. A score serves each save of its step, and a mark only its own."""
        of_step = self.side_by_step.get((manifest.run, manifest.step), ())
        serving = [name for name in of_step if isinstance(name, ScoreName) or _save(name) == _save(manifest)]
        return sorted(serving, key=attrgetter("path"))

    def scores_of(self, run: str, step: int) -> list[ScoreName]:
        """Returns the step's scores, without the claims."""
        of_step = self.side_by_step.get((run, step), ())
        return sorted(name for name in of_step if isinstance(name, ScoreName) and name.is_finished)

    def changes_since(self, earlier: "Listing") -> list[StepObject]:
        """Returns the objects that are in only one of the two, and perhaps some that came and went in between."""
        if earlier.version is self.version:
            return []
        changed: list[StepObject] = []
        for version, objects in self.recent_changes:
            changed += objects
            if version is earlier.version:
                return changed
        return [*_in_only_one(earlier.manifests, self.manifests), *_in_only_one(earlier.side, self.side)]

    def orphans(
        self, among: Collection[MarkName | ScoreName], without: Collection[str] = ()
    ) -> list[MarkName | ScoreName]:
        """Returns those of the side objects that would serve no manifest, if the paths in `without` were gone."""
        if not among:
            return []
        staying = [name for path, name in self.manifests.items() if path not in without]
        steps = {(name.run, name.step) for name in staying}
        saves = set(map(_save, staying))
        return [
            n for n in among if ((n.run, n.step) not in steps if isinstance(n, ScoreName) else _save(n) not in saves)
        ]

    def with_steps_listed(self, prefix: str, listed: set[str]) -> "Listing":
        """Takes in the paths that were listed under `steps/`, or under one run's folder."""
        known = (self.manifests, self.side, self.segments)
        new = listed.difference(*known)
        went = [path for part in known for path in part.keys() - listed if path.startswith(prefix)]
        headers = {run for run in self.headers if not names.header_name(run).startswith(prefix)}
        headers.update(filter(None, map(names.run_of_header, new)))
        renames = {notice for notice in self.renames if not notice.path.startswith(prefix)}
        renames.update(filter(None, map(RenameNotice.parse, new)))
        came = [name for path in new if (name := ManifestName.parse(path) or parse_side_name(path))]
        return replace(
            self.with_objects(came, went),
            headers=frozenset(headers),
            renames=frozenset(renames),
            covers_all_runs=prefix == "steps/",
            temporary_files=self.temporary_files.union(filter(_is_temporary, new)),
        )

    def with_objects(self, came: Sequence[StepObject | SegmentName] = (), went: Collection[str] = ()) -> "Listing":
        """Takes in the objects that were put under `steps/`, and the paths that were deleted there."""
        listing = replace(self, segments=_changed(self.segments, SegmentName, came, went))
        changes = [name for name in came if not isinstance(name, SegmentName)]
        changes += [name for path in went if (name := self.manifests.get(path) or self.side.get(path))]
        if not changes:
            return listing
        side = _changed(self.side, MarkName | ScoreName, came, went)
        by_step = self.side_by_step if side is self.side else self.side_by_step.copy()
        for name in changes:
            if not isinstance(name, ManifestName):
                key = (name.run, name.step)
                of_step = by_step.pop(key, frozenset())
                of_step = of_step | {name} if name.path in side else of_step - {name}
                if of_step:
                    by_step[key] = of_step
        return replace(
            listing,
            manifests=_changed(self.manifests, ManifestName, came, went),
            side=side,
            side_by_step=by_step,
            version=object(),
            recent_changes=((self.version, changes), *self.recent_changes[: _CHANGES_REMEMBERED - 1]),
        )

    def with_packs_listed(self, new: Iterable[str], tombstones: dict[str, Tombstone]) -> "Listing":
        """Takes in the tombstones, and the new paths that were then listed under `packs/`."""
        return replace(
            self,
            tombstones=tombstones,
            temporary_files=self.temporary_files.union(filter(_is_temporary, new)),
            has_current_packs=True,
            wrote_alone=False,
        )


def _save(name: StepObject) -> tuple[str, int, int, str]:
    """Returns what identifies the save that an object belongs to."""
    return name.run, name.sequence, name.step, name.author


def _is_temporary(path: str) -> bool:
    return path.endswith(TEMPORARY_SUFFIX)


def _changed(by_path: dict[str, N], kind: Any, came: Iterable[Any], went: Iterable[str]) -> dict[str, N]:
    """Returns a copy with the names of that kind that came, and without those that went, or else the same dict."""
    added = {name.path: name for name in came if isinstance(name, kind)}
    removed = [path for path in went if path in by_path]
    if not added and not removed:
        return by_path
    copy = by_path.copy()
    copy.update(added)
    for path in removed:
        del copy[path]
    return copy


def _in_only_one(first: dict[str, N], second: dict[str, N]) -> list[N]:
    return [first.get(path) or second[path] for path in first.keys() ^ second.keys()]

"""What an image leaves out: old members of a series, and what is proven torn. In doubt, an entry stays."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from posixpath import basename, dirname
from statistics import mode

from casckpt._files import Scan, naming
from casckpt._files.naming import blanked, numbered, split, unit_of
from casckpt._files.paths import parents
from casckpt._files.scanning import is_text
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import File
from casckpt._watch.folder import TrainerFolder

_PROVE_WHOLE = (TRAINER_STATE, "commit_success.txt")  # Trainer and Orbax write them last.
_WRITTEN_LAST = (*_PROVE_WHOLE, "random_states_0.pkl")  # Accelerate does, but a script may add more.
_PAUSE, _LONG_PAUSE = 0.75, 60.0  # Seconds between two saves. Numbers like 1, 2, 3 may be shards', and need more.
_LARGEST_POINTER, _MOST_COMPARED, _SMALL, _TINY = 64 << 10, 16, 1024, 16


@dataclass(eq=False)
class Member:
    path: str
    paths: list[str] = field(default_factory=list)  # Itself, and all that is in it.
    size: int = 0
    born: float = 0
    came: float = 0
    place: tuple[int, int] = (0, 0)  # Members with the same place belong together.
    is_a_save: bool = True  # More than a number and a clock say so. A shard or an experiment has those too.
    successors: list["Member"] = field(default_factory=list)  # Up to two.


def _superseded(folder: TrainerFolder, paths: Iterable[str]) -> Iterator[Member]:
    """The entries among `paths` that have a successor."""
    series: dict[str, dict[str, Member]] = defaultdict(dict)
    for path in paths:
        for part in numbered(path):
            series[split(part)[0]].setdefault(part, Member(part)).paths.append(path)
    for members in ([*members.values()] for members in series.values() if len(members) > 1):
        for member in members:
            entries = [folder.entries[path] for path in member.paths]
            files = [entry for entry in entries if entry.size] or entries
            member.size = sum(entry.size for entry in files)
            member.born, member.came = min(entry.born for entry in files), max(entry.came for entry in files)
        is_stated = _place(folder, members)
        # The largest member of each save stands for it.
        saves = list({m.place: m for m in sorted(members, key=lambda m: (m.place, m.size))}.values())
        index = {save.place: at for at, save in enumerate(saves)}
        for member in members:
            for later in saves[index[member.place] + 1 : index[member.place] + _MOST_COMPARED]:
                # The numbers and the order of coming have to agree. A much smaller save may never have got far.
                agree = later.came > member.came - _PAUSE if is_stated else split(later.path) > split(member.path)
                if agree and 2 * later.size + _SMALL >= member.size and len(member.successors) < 2:
                    member.successors.append(later)
        yield from (member for member in members if member.successors)


def _place(folder: TrainerFolder, members: list[Member]) -> bool:
    """Places members by the steps that their names or contents state, and returns True; or else by their pauses."""
    members.sort(key=lambda member: (member.came, member.path))
    known, name = {split(member.path)[1] for member in members}, basename(members[-1].path)
    is_dense = any((*own[:at], own[at] + 1, *own[at + 1 :]) in known for own in known for at in range(len(own)))
    if naming.states_its_step(name, may_be_a_shard=is_dense and len(members[-1].paths) == 1):
        for member in members:
            member.place = naming.epoch_in(basename(member.path)) or 0, naming.count_in(basename(member.path)) or 0
    elif all((facts := folder.facts(m.path)).is_told and facts.step in split(m.path)[1] for m in members):
        for member in members:
            member.place = 0, folder.facts(member.path).step or 0
    else:
        for earlier, member in pairwise(members):
            member.place = 0, earlier.place[1] + (member.born - earlier.came >= (_LONG_PAUSE if is_dense else _PAUSE))
        for member in members:
            member.is_a_save = naming.is_one_save(member.path, member.paths, may_be_a_shard=is_dense)
        return False
    return True


def old_members(folder: TrainerFolder, paths: Collection[str], spared: Collection[str]) -> list[Member]:
    """Those with two successors, or one that is proven whole, unless they are `spared` or something names them."""
    whole = {dirname(path) for path in paths if path.endswith(_PROVE_WHOLE)}
    old = [m for m in _superseded(folder, paths) if m.successors[1:] or m.successors[0].path in whole]
    going = {path for member in old for path in member.paths}
    named = set(spared).union(*(_mentions(folder, path) for path in paths if path not in going))
    return [member for member in old if named.isdisjoint([*member.paths, *naming.aliases(member.path)])]


def _mentions(folder: TrainerFolder, path: str) -> set[str]:
    """The names that a link or a small text file points to. Of a log, only the last line counts."""
    entry, full, text = folder.entries[path], os.path.join(folder.path, path), ""
    if entry.mentions is None:
        if not entry.size and os.path.islink(full):
            text = os.path.realpath(full).removeprefix(os.path.realpath(folder.path))
        elif path.endswith((f"/{TRAINER_STATE}", ".ckpt")):
            text = folder.facts(path.removesuffix(f"/{TRAINER_STATE}")).best or ""
        elif entry.size <= _LARGEST_POINTER and is_text(data := folder.read(path, 0, entry.size)):
            text = data.decode(errors="surrogateescape").strip()
        entry.mentions = naming.names_in(text.rpartition("\n")[2] if entry.is_log or path.endswith(".log") else text)
    return entry.mentions


def outnumbered(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    """The paths in an entry that one of `others` is named like, with higher numbers."""
    highest = dict(sorted(map(split, others)))
    return {p for p in paths if highest and any(highest.get(key, ()) > own for key, own in map(split, numbered(p)))}


def kept_across_gaps(paths: Iterable[str]) -> set[str]:
    """The members from before a gap in evenly spaced numbers. Their trainer has removed later ones."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    kept: set[str] = set()
    for path in (path for path in paths if split(path)[1]):
        series[split(path)[0]][split(path)[1][-1]] = path
    for members in (members for members in series.values() if len(members) > 2):
        gaps = [(later - earlier, later) for earlier, later in pairwise(sorted(members))]
        period = gaps[-1][0]
        if period == mode(sorted(gap for gap, _ in gaps)) and not any(gap % period for gap, _ in gaps):
            end = max((later for gap, later in gaps if gap > period), default=-1)
            kept.update(path for number, path in members.items() if number < end)
    return kept


def missed_saves(folder: TrainerFolder) -> Iterator[tuple[int, set[str]]]:
    """Each changed save that has a successor, oldest first: its number or -1, and what came with it or before it."""
    fresh = {path: entry.came for path, entry in folder.entries.items() if entry.is_fresh}
    saves, moving = defaultdict(set), set()
    for member in _superseded(folder, fresh):
        moving.add(split(member.path)[0])
        for path in member.paths:
            number = naming.number_of_save(path)
            saves[(-1, *split(member.path)[1]) if number is None else (number,)].add(path)
    others = [path for path in fresh if saves and moving.isdisjoint(split(part)[0] for part in numbered(path))]
    for (number, *_), paths in sorted(saves.items()):
        came = max(map(fresh.__getitem__, paths))
        paths.update(path for path in others if fresh[path] <= came)
        yield number, paths.union(*map(parents, paths))


def torn_among(folder: TrainerFolder, scan: Scan, image: Mapping[str, File], is_finished: bool) -> dict[str, str]:
    """Each scanned entry that its format or its trainer's marker shows to be torn, with the reason."""
    torn, entries = scan.folder.torn(folder.entries), folder.entries
    for path in scan.folder.cut_short:
        # An empty file in a checkpoint may be a marker, and an open list a log. Only a forerunner can tell.
        if path.endswith(".json") or (entries[path].size < _TINY and unit_of(path) != path):
            forerunners = [file for file in image.values() if file.size > 1 and blanked(file.path) == blanked(path)]
            if entries[path].is_log or not forerunners:
                del torn[path]
    markers = {split(dirname(path))[0]: path for path in image if basename(path) in _WRITTEN_LAST and not is_finished}
    for path in (file.path for file in scan.files if not file.rest and file.link is None):
        earlier, marker = os.path.split(markers.get(split(path)[0], ""))
        if marker and split(earlier) < split(path) and f"{path}/{marker}" not in entries:
            torn[path] = f"{path!r} has no {marker}"
    return torn


def with_their_saves(folder: TrainerFolder, faulty: Collection[str]) -> set[str]:
    """The faulty paths, and the changed ones that belong to the same numbered checkpoint as one of them."""
    saves = {(dirname(unit_of(p)), naming.number_of_save(p)) for p in faulty if naming.is_in_a_checkpoint(p)}
    fresh = (path for path, entry in folder.entries.items() if entry.is_fresh) if saves else ()
    return {*faulty, *(path for path in fresh if (dirname(unit_of(path)), naming.number_of_save(path)) in saves)}

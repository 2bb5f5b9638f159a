"""Finds what an image leaves out: old members of a series, and what is proven torn. In doubt, an entry stays.

A series is entries whose names differ only in numbers, such as `checkpoint-500` and `checkpoint-1000`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from posixpath import basename, dirname
from statistics import mode

from casckpt._files import Scan, naming
from casckpt._files.images import is_text
from casckpt._files.naming import blanked, numbered, save_of, series_of
from casckpt._files.paths import parents
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import File
from casckpt._watch.folder import TrainerFolder

_PROVE_WHOLE = (TRAINER_STATE, "commit_success.txt")  # Trainer and Orbax write them last.
_WRITTEN_LAST = (*_PROVE_WHOLE, "random_states_0.pkl")  # Accelerate does, but a script may add more.
_PAUSE, _LONG_PAUSE = 0.75, 60.0  # Seconds between two saves. Numbers like 1, 2, 3 may be shards', and need more.
_MOST_COMPARED = 16
_LARGEST_POINTER, _SIZE_TOLERANCE, _LARGEST_MARKER = 64 << 10, 1024, 15  # In bytes.
_NUMBERED_NAME = re.compile(r"(?=.*[0-9]).*([A-Za-z]|[0-9][-_][0-9])")
# A bare number points to a member if it stands alone, is a folder in a path, or follows "best".
_POINTED_NUMBER = re.compile(
    r"(?i)(?:\A(?=[0-9]+\Z)|/(?=[0-9]+(?:[/\"'\n]|\Z))|best[^0-9\n]{0,20})([0-9]{1,18})(?![.0-9])"
)


@dataclass(eq=False)
class SeriesMember:
    """A numbered file or folder, such as `checkpoint-500`."""

    path: str
    paths: list[str] = field(default_factory=list)  # Itself, and all that is in it.
    size: int = 0
    began: float = 0
    ended: float = 0
    position: tuple[int, int] = (0, 0)  # Members with the same position are parts of one save.
    is_a_save: bool = True  # More than a number and a pause say so. A shard or an experiment has those too.
    successors: list["SeriesMember"] = field(default_factory=list)  # Up to two.


def _superseded(folder: TrainerFolder, paths: Iterable[str]) -> Iterator[SeriesMember]:
    """Yields the members among `paths` that have a successor."""
    series: dict[str, dict[str, SeriesMember]] = defaultdict(dict)
    for path in paths:
        for part in numbered(path):
            series[series_of(part).pattern].setdefault(part, SeriesMember(part)).paths.append(path)
    for members in (list(by_path.values()) for by_path in series.values() if len(by_path) > 1):
        for member in members:
            entries = [folder.entries[path] for path in member.paths]
            files = [entry for entry in entries if entry.size] or entries
            member.size = sum(entry.size for entry in files)
            member.began, member.ended = min(entry.began for entry in files), max(entry.ended for entry in files)
        is_stated = _set_positions(folder, members)
        # The largest member of each save stands for it.
        saves = list({m.position: m for m in sorted(members, key=lambda m: (m.position, m.size))}.values())
        index = {save.position: at for at, save in enumerate(saves)}
        for member in members:
            at = index[member.position]
            for later in saves[at + 1 : at + _MOST_COMPARED]:
                # The numbers and the order of writing have to agree. A much smaller save may never have got far.
                if is_stated:
                    agree = later.ended > member.ended - _PAUSE
                else:
                    agree = series_of(later.path) > series_of(member.path)
                if agree and 2 * later.size + _SIZE_TOLERANCE >= member.size and len(member.successors) < 2:
                    member.successors.append(later)
        yield from (member for member in members if member.successors)


def _set_positions(folder: TrainerFolder, members: list[SeriesMember]) -> bool:
    """Orders members by the steps that their names or contents state, and returns True; or else by their pauses."""
    members.sort(key=lambda member: (member.ended, member.path))
    known, name = {series_of(member.path).numbers for member in members}, basename(members[-1].path)
    is_consecutive = any((*own[:at], own[at] + 1, *own[at + 1 :]) in known for own in known for at in range(len(own)))
    may_be_ranks = is_consecutive and len(members[-1].paths) == 1  # As the files `ckpt_2.pt` and `ckpt_3.pt` may.
    names_a_step = naming.step_in(name) is not None or naming.epoch_in(name) is not None
    if names_a_step or (naming.count_in(name) is not None and not may_be_ranks):
        for member in members:
            member.position = naming.epoch_in(basename(member.path)) or 0, naming.count_in(basename(member.path)) or 0
        return True
    if all((facts := folder.facts(m.path)).is_confirmed and facts.step in series_of(m.path).numbers for m in members):
        for member in members:
            member.position = 0, folder.facts(member.path).step or 0
        return True
    for earlier, member in pairwise(members):
        has_paused = member.began - earlier.ended >= (_LONG_PAUSE if is_consecutive else _PAUSE)
        member.position = (0, earlier.position[1] + 1) if has_paused else earlier.position
    for member in members:
        is_named = naming.count_in(basename(member.path)) is not None
        is_named = is_named or (not is_consecutive and naming.is_in_a_checkpoint(member.path))
        # An experiment has checkpoints inside it.
        member.is_a_save = is_named and all(save_of(path) == member.path for path in member.paths)
    return False


def old_members(folder: TrainerFolder, paths: Collection[str], spared: Collection[str]) -> list[SeriesMember]:
    """Returns those with two successors, or one that is proven whole, unless `spared` or something names them."""
    whole = {dirname(path) for path in paths if path.endswith(_PROVE_WHOLE)}
    old = [m for m in _superseded(folder, paths) if len(m.successors) == 2 or m.successors[0].path in whole]
    going = {path for member in old for path in member.paths}
    named = set(spared).union(*(_mentions(folder, path) for path in paths if path not in going))

    def is_named(member: SeriesMember) -> bool:
        name, number = basename(member.path), series_of(member.path).numbers[-1]
        return not named.isdisjoint([*member.paths, name, naming.stem(name), str(number)])

    return [member for member in old if not is_named(member)]


def _mentions(folder: TrainerFolder, path: str) -> set[str]:
    """Returns the names and numbers that a link, a small text file or a checkpoint's note of the best points to."""
    entry, full, text = folder.entries[path], folder.path_of(path), ""
    if entry.mentions is not None:
        return entry.mentions
    if not entry.size and os.path.islink(full):
        text = os.path.realpath(full).removeprefix(os.path.realpath(folder.path))
    elif path.endswith((f"/{TRAINER_STATE}", ".ckpt")):
        text = folder.facts(path.removesuffix(f"/{TRAINER_STATE}")).best or ""
    elif entry.size <= _LARGEST_POINTER and is_text(data := folder.read(path, 0, entry.size)):
        text = data.decode(errors="surrogateescape").strip()
    if entry.is_log or path.endswith(".log"):  # Its earlier lines name every checkpoint that there ever was.
        text = text.rpartition("\n")[2]
    words = {*re.findall(r"[\w.+=@-]+", text), *map(str.strip, re.split(r"""[/\\\n"']""", text))}
    names = {word.rstrip(".") for word in words if _NUMBERED_NAME.match(word)}
    entry.mentions = names | {str(int(number)) for number in _POINTED_NUMBER.findall(text)}
    return entry.mentions


def outnumbered(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    """Returns the paths that lie in a member of a series, if one of `others` is a member with higher numbers."""
    if not (highest := dict(sorted(map(series_of, others)))):
        return set()
    return {path for path in paths if any(highest.get(key, ()) > own for key, own in map(series_of, numbered(path)))}


def kept_across_gaps(paths: Iterable[str]) -> set[str]:
    """Returns the members from before a gap in evenly spaced numbers. Their trainer has removed later ones."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for path in paths:
        pattern, numbers = series_of(path)
        if numbers:
            series[pattern][numbers[-1]] = path
    kept: set[str] = set()
    for members in (members for members in series.values() if len(members) > 2):
        gaps = [(later - earlier, later) for earlier, later in pairwise(sorted(members))]
        period = gaps[-1][0]
        if period == mode(sorted(gap for gap, _ in gaps)) and not any(gap % period for gap, _ in gaps):
            end = max((later for gap, later in gaps if gap > period), default=-1)
            kept.update(path for number, path in members.items() if number < end)
    return kept


def missed_saves(folder: TrainerFolder) -> Iterator[tuple[int, set[str]]]:
    """Yields each new save that has a successor, oldest first: its number or -1, and what came with it or before it."""
    new = {path: entry.ended for path, entry in folder.entries.items() if entry.is_new}
    saves, patterns = defaultdict(set), set()
    for member in _superseded(folder, new):
        pattern, numbers = series_of(member.path)
        patterns.add(pattern)
        for path in member.paths:
            number = naming.number_of_save(path)
            saves[(-1, *numbers) if number is None else (number,)].add(path)
    others = [path for path in new if saves and patterns.isdisjoint(series_of(part).pattern for part in numbered(path))]
    for (number, *_), paths in sorted(saves.items()):
        ended = max(new[path] for path in paths)
        paths.update(path for path in others if new[path] <= ended)
        yield number, paths.union(*map(parents, paths))


def torn_among(folder: TrainerFolder, scan: Scan, image: Mapping[str, File], is_finished: bool) -> dict[str, str]:
    """Returns each scanned entry that its format or its trainer's marker shows to be torn, with the reason."""
    entries = folder.entries
    torn = scan.parser.torn(entries)
    for path in scan.parser.cut_short:
        # An empty file in a checkpoint may be a marker, and an open list a log. Only the last image can tell.
        if path.endswith(".json") or (entries[path].size <= _LARGEST_MARKER and save_of(path) != path):
            was_whole = any(file.size > 1 and blanked(file.path) == blanked(path) for file in image.values())
            if entries[path].is_log or not was_whole:
                del torn[path]
    if is_finished:  # A trainer that succeeded may have left a marker out on purpose.
        return torn
    markers = {series_of(dirname(path)).pattern: path for path in image if basename(path) in _WRITTEN_LAST}
    for path in (file.path for file in scan.files if not file.rest and file.link is None):
        earlier, marker = os.path.split(markers.get(series_of(path).pattern, ""))
        if marker and series_of(earlier) < series_of(path) and f"{path}/{marker}" not in entries:
            torn[path] = f"{path!r} has no {marker}"
    return torn


def with_their_saves(folder: TrainerFolder, faulty: Collection[str]) -> set[str]:
    """Returns the faulty paths, and the new ones that belong to the same numbered checkpoint as one of them."""

    def checkpoint_of(path: str) -> tuple[str, int | None]:
        return dirname(save_of(path)), naming.number_of_save(path)

    checkpoints = {checkpoint_of(path) for path in faulty if naming.is_in_a_checkpoint(path)}
    new = (path for path, entry in folder.entries.items() if checkpoints and entry.is_new)
    return {*faulty, *(path for path in new if checkpoint_of(path) in checkpoints)}

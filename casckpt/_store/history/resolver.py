"""From what the user names, a run and a ref, to a checkpoint.

Where a function takes `run`, None means "main", or, for reading, the store's only run.
"""

import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TypeVar

from casckpt._backends import retry
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._base.units import parse_count
from casckpt._format.names import clean_run_name, time_of
from casckpt._format.record import Best
from casckpt._format.selection import Selection
from casckpt._store.history.checkpoints import Checkpoint, Copy, healthy_first, newest_healthy, ranked, read_objects
from casckpt._store.history.direction import has_doubtful_best, settled
from casckpt._store.history.health import LAST_GOOD_STEP, ways_out
from casckpt._store.history.history import History
from casckpt._store.history.logged import better_step_elsewhere
from casckpt._store.repo.objects import confirm
from casckpt._store.repo.renames import require_whole_run
from casckpt._store.repo.repo import Repository

T = TypeVar("T")
Ref = int | str

TRAINERS_BEST = "trainer-best"
"""The tag of the step that another program's trainer rates best."""

_WORDS = ("latest", "best", "healthy")
_STEP_REF = re.compile(r"([0-9]{1,19})(?:@([0-9a-f]{1,12}))?")
_BEFORE_LATEST = re.compile(r"latest\s*~\s*([0-9]{1,19})?", re.IGNORECASE)
_MAX_TAG_LENGTH = 200
_LISTINGS = 6


def run_name(run: str | None) -> str:
    return "main" if run is None else clean_run_name(run)


def split_ref(ref: object, run: str) -> tuple[str, str]:
    """Returns the run that `ref` names, or else `run`, and the ref within that run in its clean form."""
    if not isinstance(ref, str):
        return run, str(parse_count(ref, "a step", least=0))
    other, colon, ref = unicodedata.normalize("NFC", ref).rpartition(":")
    ref = ref.strip()
    return clean_run_name(other) if colon else run, ref.lower() if ref.lower() in _WORDS else ref


def tag_text(tag: object) -> str:
    """Returns the tag as it is stored. Unlike `clean_tags`, it lets through a name that an old store may have."""
    if not isinstance(tag, str) or not 0 < len(tag.strip()) <= _MAX_TAG_LENGTH:
        raise UsageError(f"a tag must be text of 1 to {_MAX_TAG_LENGTH} characters, not {tag!r:.100}")
    return unicodedata.normalize("NFC", tag.strip())


def clean_tags(tags: str | Iterable[str] | None) -> list[str]:
    """Normalises new tags, and refuses those that would read as another kind of ref."""
    if tags is None:
        return []
    cleaned = [tag_text(tag) for tag in (tags if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags])]
    for tag in cleaned:
        if ":" in tag or tag.lower() in _WORDS or _STEP_REF.fullmatch(tag) or _BEFORE_LATEST.fullmatch(tag):
            raise UsageError(
                f"the tag {tag!r} would read as a step, latest, best, healthy, latest~N or RUN:REF; choose another"
            )
    return cleaned


def settled_history(repo: Repository, run: str) -> History:
    """Lists the run until two listings agree: beside a rotation, one listing can miss every step."""
    history = History.listed(repo, run)
    for number in range(_LISTINGS):
        if not history.checkpoints and run in repo.headers:
            retry.pause(repo.backend.retry_delays[0] * number / _LISTINGS)
        repo.refresh(packs=False, run=run)
        before, history = history, history.updated(repo)
        if history is before and (history.checkpoints or run not in repo.headers):
            break
    return history


def confirmed(repos: Sequence[Repository], choose: Callable[[], T]) -> T:
    """Returns what `choose` makes of the objects themselves, and not of a summary. Use it for whatever deletes.

    If a store's summary turns out to be wrong, it is dropped, and `choose` is called again.
    """
    chosen = choose()
    are_true = [confirm(repo, [*repo.manifests.values(), *repo.listing.side.values()]) for repo in repos]
    return chosen if all(are_true) else choose()


def require_folder(repo: Repository) -> None:
    """Raises if the store is a folder that does not exist."""
    if repo.backend.folder and not os.path.isdir(repo.backend.folder):
        raise NotFoundError(f"there is no store at {repo.url}; check the path")


def require_store(repo: Repository) -> None:
    """Raises if the last listing showed no store at all."""
    if not repo.format and not repo.manifests and not repo.headers:
        raise NotFoundError(f"there is no store at {repo.url}; check the {'path' if repo.backend.folder else 'URL'}")


def lost_steps(repo: Repository, run: str) -> DamagedError:
    """Returns the error for a run that has a header, but no steps."""
    return DamagedError(
        f"run {run!r} has had steps in {repo.url}, but none is there now; "
        "pull them from a copy, or start afresh under another run name"
    )


def copies_by_run(repo: Repository) -> dict[str, list[Copy]]:
    """Lists the store, and returns each run's manifests. A run that has lost its steps has none."""
    require_folder(repo)
    repo.refresh(packs=False)
    if not repo.backend.folder:  # An empty folder passes for an empty store.
        require_store(repo)
    by_run: dict[str, list[Copy]] = {}
    for manifest in sorted(repo.manifests.values()):
        by_run.setdefault(manifest.run, []).append(Copy(repo, manifest))
    by_run |= {name: settled_history(repo, name).copies for name in repo.headers - by_run.keys()}
    return dict(sorted(by_run.items()))


def histories(repo: Repository, run: str | None) -> dict[str, History]:
    """Lists the store, and returns the history of the run named, or else of each run."""
    by_run = copies_by_run(repo)
    return _histories_of(repo, by_run, [name for name in by_run if run is None or name == clean_run_name(run)], run)


def matching(repo: Repository, pattern: str | None) -> dict[str, History]:
    """Lists the store, and returns the history of each run that a name or glob matches, or else of each run."""
    by_run = copies_by_run(repo)
    return _histories_of(repo, by_run, list(by_run) if pattern is None else matching_names(pattern, by_run), pattern)


def _histories_of(
    repo: Repository, by_run: dict[str, list[Copy]], names: list[str], asked: str | None
) -> dict[str, History]:
    """Reads the histories of these runs. It raises if the user `asked` for a name or glob, and got none."""
    if asked is not None and not names:
        others = f"; it has {', '.join(map(repr, list(by_run)[:20]))}" if by_run else ", nor any other"
        if matching_names(asked, by_run):
            others += ". A glob goes with ls, log and gc, and in a ref only with best, as in '*:best'"
        elif by_run and asked == "main":
            others += f". Name the run, as in the ref {min(by_run) + ':latest'!r}"
        raise NotFoundError(f"{repo.url} has no run {clean_run_name(asked)!r}{others}")
    read_objects(copy for name in names for copy in by_run[name])  # At once, and not run after run.
    return {name: History.of(name, by_run[name]) for name in names}


def is_glob(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def matching_names(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the run of that very name, or else those that it matches as a glob."""
    pattern = clean_run_name(pattern)
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def run_and_ref(repo: Repository, ref: Ref, run: str | None) -> tuple[str, str]:
    """Splits the ref as `split_ref` does. For a glob with `best`, it finds the run with the best step of all."""
    name, within = split_ref(ref, run_name(run))
    if within != "best" or not is_glob(name) or name in (found := matching(repo, name)):
        return name, within
    chosen = winner_in(repo, found.values())
    return chosen.run, "best" if recorded_rule(found[chosen.run]) else chosen.label


def history_of(repo: Repository, ref: Ref, run: str | None, *, reading: bool = True) -> tuple[History, str]:
    """Lists the run that `ref` or `run` names, and returns its history and the ref within it.

    It raises if the run has no steps. For `reading`, a store's only run stands in for "main".
    """
    require_folder(repo)
    name, within = run_and_ref(repo, ref, run)
    history = settled_history(repo, name)
    if not history.checkpoints and reading and run is None and ":" not in str(ref):
        name = next(iter(runs)) if len(runs := copies_by_run(repo)) == 1 else name
    require_whole_run(repo, name)
    if not history.checkpoints:
        history = histories(repo, name)[name]
    if not history.checkpoints:
        raise lost_steps(repo, name)
    if reading and within == "best" and (message := best_step_elsewhere(repo, history)):
        raise NotFoundError(message)
    return history, within


def best_step_elsewhere(repo: Repository, history: History) -> str | None:
    """Returns a message if the run's best step is on a remote, and not in this store."""
    rule = recorded_rule(history) or (None if TRAINERS_BEST in history.tags else trainers_rule(history))
    if not rule:
        return None
    return better_step_elsewhere(repo, [history], rule, next(iter(healthy_first(ranked(history.line, rule))), None))


def find(repo: Repository, ref: Ref, run: str | None) -> tuple[History, Checkpoint]:
    """Lists the store, and returns the step that `ref` names, with its run's history."""
    history, ref = history_of(repo, ref, run)
    return history, resolve(history, ref)


def find_for_loading(repo: Repository, ref: Ref, run: str | None) -> Checkpoint:
    """Finds a step for a reader that makes do with a partial copy, and refuses it as `require_healthy` does."""
    history, ref = history_of(repo, ref, run)
    return require_healthy(resolve(history, ref), ref)


def select(repo: Repository, refs: Sequence[Ref], run: str | None, *, reading: bool) -> dict[History, list[Checkpoint]]:
    """Returns the steps that the refs name, or else all steps, by run and in the order of saving."""
    if not refs:
        return {history: history.checkpoints for history in histories(repo, run).values()}
    by_run: dict[str, History] = {}
    chosen = set()
    previous = None
    for given in refs:
        history, ref = history_of(repo, given, run, reading=reading)
        if previous and not reading:
            require_clear_run(given, run, history.run, previous)
        previous = history.run
        chosen.add(resolve(by_run.setdefault(history.run, history), ref))
    return {history: [c for c in history.checkpoints if c in chosen] for history in by_run.values()}


def require_clear_run(ref: Ref, run: str | None, found: str, previous: str) -> None:
    """Raises if a ref without a run was `found` in another run than the ref before it, as the 2 of `fork:1 2` is."""
    if run is None and ":" not in str(ref) and found != previous:
        meanings = " or ".join(repr(f"{name}:{ref}") for name in (previous, found))
        raise UsageError(f"{ref!r} names no run, and follows a step of run {previous!r}; write {meanings}")


def resolve(history: History, ref: str, best: Best | None = None) -> Checkpoint:
    """Returns the checkpoint that a ref names, given in its clean form. `best` overrides the run's own rule."""
    if not history.checkpoints:
        raise NotFoundError(f"run {history.run!r} has no steps")
    if ref == "latest":
        if len(history.heads) > 1:
            raise CasckptError(divergence(history))
        return history.checkpoints[-1]
    if ref == "best":
        return _best(history, settled(best, history.heads) or recorded_rule(history))
    if match := _STEP_REF.fullmatch(ref):
        return _step(history, int(match[1]), match[2])
    if ref == "healthy":
        return _healthy(history)
    if match := _BEFORE_LATEST.fullmatch(ref):
        return _before_latest(history, int(match[1] or 1))
    _require_sound_marks(history, ref)
    if ref in history.tags:
        return history.tags[ref]
    known = f"its tags are {some(list(map(repr, history.tags)))}" if history.tags else "it has no tags"
    raise NotFoundError(
        f"run {history.run!r} has no tag {ref!r:.200}; {known}. A ref can also be a step, "
        "latest, latest~N, best or healthy"
    )


def resolve_for_loading(history: History, ref: str, only: Selection | None, best: Best | None = None) -> Checkpoint:
    """Resolves the ref as `resolve_whole` does, and refuses a suspect step unless its number or a tag names it."""
    return require_healthy(resolve_whole(history, ref, only, best), ref)


def require_healthy(checkpoint: Checkpoint, ref: str) -> Checkpoint:
    """Returns the step that `ref` gave, unless it is suspect and the user did not pick that very step."""
    is_relative = ref in ("latest", "best") or _BEFORE_LATEST.fullmatch(ref)
    if is_relative and (record := checkpoint.record) and record.suspect:
        advice = ways_out(checkpoint.copies[0].repo.url, record.run) if ref == "latest" else LAST_GOOD_STEP
        raise CasckptError(
            f"step {record.step}, the {ref} of run {record.run!r}, is suspect: {record.suspect}. {advice}. "
            f"The ref {record.step} takes it as it is"
        )
    return checkpoint


def resolve_whole(history: History, ref: str, only: Selection | None, best: Best | None = None) -> Checkpoint:
    """Resolves the ref among the whole steps, and the partial copies that hold all of `only`."""
    try:
        return resolve(history.holding(only), ref, best)
    except NotFoundError:
        partial = resolve(history, ref, best)
        held = partial.record.only if partial.record else None
        raise NotFoundError(
            f"step {partial.step} of run {history.run!r} is only a partial copy in {partial.copies[0].repo.url}, "
            f"which cannot stand in for a whole checkpoint; pass only={held!r} to take what it holds"
        ) from None


def divergence(history: History) -> str:
    """Returns a message that names the heads of a run with several, where each is, and the way out."""
    heads = [checkpoint for head in history.heads if (checkpoint := history.with_id((head.sequence, head.author)))]
    places = [list(dict.fromkeys(copy.repo.url for copy in head.copies)) for head in heads]
    named = " and ".join(f"'{head.label}' (in {', '.join(urls)})" for head, urls in zip(heads, places, strict=True))
    run = "" if history.run == "main" else f" --run {shlex.quote(history.run)}"
    with_all = [url for url in places[0] if all(url in urls for urls in places)]
    # A step in parts cannot be copied out of its node's store, so the others have to come to it.
    in_parts = [head for head in heads if head.in_parts]
    store = in_parts[0].copies[0].repo.url if in_parts else (with_all or places[0])[0]
    sources = dict.fromkeys(shlex.quote(urls[0]) for urls in places if store not in urls)
    pulls = "".join(f"`casckpt pull {shlex.quote(store)} {source}{run}`, then " for source in sources)
    spread = "".join(
        f". '{head.label}' is spread over the nodes: to choose that one, pass it to `resume` once" for head in in_parts
    )
    return (
        f"run {history.run!r} has diverged: several writers continued it, up to steps {named}. Every history is "
        f"kept, so name the step that you want, or choose one for good: {pulls}"
        f"`casckpt rewind {shlex.quote(store)} REF{run}`{spread}"
    )


def _require_sound_marks(history: History, tag: str) -> None:
    """Raises if a damaged mark was put since the tag was last set, as it may have moved the tag."""
    tagged = history.tags.get(tag)
    set_at = tagged.tag_marks[tag].version / 1e6 if tagged else 0
    # Ids have whole milliseconds.
    if steps := [c.step for c in history.marked if any(time_of(m.name.id) + 0.001 > set_at for m in c.damaged_marks)]:
        raise DamagedError(
            f"it is not known which step of run {history.run!r} has the tag {tag!r:.200}, as a tag of step "
            f"{some(steps)} is damaged; set it again with `casckpt tag`, or `casckpt verify --repair-from URL`"
        )


def recorded_rule(history: History) -> Best | None:
    """Returns the rule that the run's best step goes by, if it has one."""
    head = next((head for head in history.heads if head.best), None)
    if head and head.best and has_doubtful_best(head):
        raise UsageError(
            f"run {history.run!r} has recorded that the lowest {head.best.metric!r} is best, which may never have been "
            "meant; name the step, which `casckpt ls` shows, or save one with best_mode='min' or 'max'"
        )
    return head.best if head else None


def trainers_rule(history: History) -> Best | None:
    """Returns the rule by which another program's trainer rates its steps, if the run has recorded one."""
    return next((head.trainer_best for head in history.heads if head.trainer_best), None)


def shared_rule(runs: Iterable[History]) -> Best:
    """Returns the one rule for the best step that the runs have. Those without a rule go by it too."""
    rules = {rule: history.run for history in runs if (rule := recorded_rule(history) or trainers_rule(history))}
    if not rules:
        raise NotFoundError("none of these runs has a rule for its best step; save with Keep(best=METRIC)")
    if len(rules) > 1:
        named = some([f"{run!r} by the {rule.mode} of {rule.metric!r}" for rule, run in rules.items()])
        raise UsageError(f"these runs rate their steps differently: {named}; name one, or write a glob for fewer")
    return next(iter(rules))


def winner(runs: Collection[History]) -> Checkpoint:
    """Returns the best of the runs' best steps. Of equals, it is that of the first run."""
    rule = shared_rule(runs)
    rivals = []
    for history in runs:
        with suppress(NotFoundError):  # It has no value yet.
            rivals.append(_best(history, rule))
    if not rivals:
        raise NotFoundError(f"no step of these runs has a value for {rule.metric!r}, so none is best")
    return healthy_first(ranked(rivals, rule))[0]


def winner_in(repo: Repository, runs: Collection[History]) -> Checkpoint:
    """Returns the `winner` among one store's runs, and raises if a remote of theirs has a better step."""
    chosen = winner(runs)
    if message := better_step_elsewhere(repo, runs, shared_rule(runs), chosen):
        raise NotFoundError(message)
    return chosen


def _best(history: History, best: Best | None) -> Checkpoint:
    if not best and TRAINERS_BEST in history.tags:
        return history.tags[TRAINERS_BEST]
    if not best:
        raise NotFoundError(f"run {history.run!r} has no rule for its best step; save with Keep(best=METRIC)")
    ranking = healthy_first(ranked(history.line, best))
    if lost := [checkpoint.step for checkpoint in history.line if checkpoint.may_have_lost(best.metric)]:
        raise DamagedError(
            f"the best step of run {history.run!r} is not known, as a score of step {some(lost)} is damaged; "
            f"set its {best.metric!r} again with `casckpt metric`, or name a step"
        )
    if not ranking:
        raise NotFoundError(f"no step of run {history.run!r} has a value for {best.metric!r}, so none is best")
    return ranking[0]


def _healthy(history: History) -> Checkpoint:
    latest = resolve(history, "latest")
    if not (healthy := newest_healthy(history.line)):
        reason = latest.record.suspect if latest.record else "its record cannot be read"
        raise NotFoundError(f"run {history.run!r} has no healthy step; as for its latest, step {latest.step}, {reason}")
    return healthy


def _before_latest(history: History, count: int) -> Checkpoint:
    resolve(history, "latest")  # There is no one line to count along in a run that has diverged.
    if count >= len(line := history.line):
        steps = some([checkpoint.step for checkpoint in line])
        raise NotFoundError(f"run {history.run!r} has no latest~{count}; the steps that lead to its latest are {steps}")
    return line[-1 - count]


def _step(history: History, step: int, author: str | None) -> Checkpoint:
    """Returns the save of that step which stands, or that author's. Abandoned saves count only if there is no other."""
    found = [
        c for c in history.saves_of(step) if (c.author.startswith(author) if author else c not in history.replaced)
    ]
    found = [checkpoint for checkpoint in found if not history.is_abandoned(checkpoint)] or found
    if not found:
        steps = some([checkpoint.step for checkpoint in history.standing])
        raise NotFoundError(f"run {history.run!r} has no step {step}{f'@{author}' if author else ''}; it has {steps}")
    if not author and found[1:] and (last := found[-1].record) and last.suspect and not last.incomplete:
        # The healthy save of the step still stands, but is no rival of the one that followed it.
        found = [checkpoint for checkpoint in found[:-1] if not checkpoint.seen_by(last)] + found[-1:]
    if len(labels := {checkpoint.label for checkpoint in found}) > 1:
        raise UsageError(f"several writers saved step {step}; name one of {', '.join(map(repr, sorted(labels)))}")
    return found[-1]


def some(items: Sequence[object]) -> str:
    """Lists the items for a message: all of them, or the first and the last few."""
    return ", ".join(map(str, items if len(items) <= 12 else [*items[:3], "...", *items[-8:]]))

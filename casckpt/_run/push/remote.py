"""`Remote`: one destination for a run's checkpoints."""

import enum
import os
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, InitVar, dataclass

from casckpt._backends.options import Options, pickled
from casckpt._backends.urls import open_backend
from casckpt._base.display import as_constructed
from casckpt._base.errors import UsageError
from casckpt._format.precision import Precision, parse_precision
from casckpt._format.selection import Patterns, Selection
from casckpt._run.cadence import Cadence, Every
from casckpt._run.publish.publish import Publish
from casckpt._store.copy.reduction import Reduction
from casckpt._store.history.retention import Keep, checked_keep

Location = str | os.PathLike[str]


class _Inherit(enum.Enum):
    KEEP = enum.auto()

    def __repr__(self) -> str:
        return "<the run's>"


@dataclass(frozen=True)
class Remote:
    """A folder or URL that saves are pushed to, in the background.

    Args:
        url: a folder, `s3://...`, `gs://...`, `hf://...`, or a URL of fsspec's.
        every: push every so many steps, or at most once in a duration. By default, every save.
        only: paths or globs. Such a copy is partial, and never stands in for a whole checkpoint.
        precision: as for `Run`, such as "compact", but for this copy alone.
        keep: its own rotation; None keeps everything. By default, the run's.
        strict: a failed push makes the next `save` raise, besides the warning.
        required: with False, its failures are only warnings, and hold up neither `resume` nor `close`.
        read_only: it is resumed and loaded from, and never written to.
        public: allows pushes to a repo or bucket that anyone can read.
        storage_options: settings and credentials for this URL alone, as in pandas.
    """

    url: str | os.PathLike[str]
    _: KW_ONLY
    every: Every = None
    only: Patterns | None = None
    precision: Precision = None
    keep: Keep | _Inherit | None = _Inherit.KEEP
    strict: bool = False
    required: bool = True
    read_only: bool = False
    public: bool = False
    storage_options: InitVar[Options | None] = None

    def __repr__(self) -> str:
        return as_constructed(self)

    def __reduce__(self) -> tuple[object, ...]:
        settings = dict(vars(self))
        return pickled(type(self), settings.pop("url"), **settings)

    def __post_init__(self, storage_options: Options | None) -> None:
        backend = open_backend(self.url, storage_options)
        if storage_options:
            object.__setattr__(self, "url", backend.url)
        Cadence(self.every)
        if isinstance(self.only, Iterator):  # It can be read only once.
            object.__setattr__(self, "only", list(self.only))
        if self.strict and not self.required:
            raise UsageError("strict=True makes a remote's failures errors, and required=False warnings; drop one")
        for_pushes = (self.every, self.only, self.precision, keep_of(self, None))
        if self.read_only and (self.strict or any(option is not None for option in for_pushes)):
            raise UsageError("a read-only remote gets no pushes, so it takes no every, only, precision, keep or strict")
        reduction_of(self)
        checked_keep(keep_of(self, None))


def reduction_of(remote: Remote) -> Reduction:
    """Returns what the remote takes of each step."""
    return Reduction(None if remote.only is None else Selection(remote.only), parse_precision(remote.precision))


def keep_of(remote: Remote, inherited: Keep | None) -> Keep | None:
    """Returns the remote's own policy, or else the `inherited` one."""
    return inherited if isinstance(remote.keep, _Inherit) else remote.keep


Remotes = Location | Remote | Publish | Iterable[Location | Remote | Publish]


def as_remotes(given: Remotes | None) -> list[Remote | Publish]:
    """Turns any form of the argument `remotes` into a list."""
    if given is None:
        return []
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [remote if isinstance(remote, Remote | Publish) else Remote(remote) for remote in several]


def distinct_urls(own: str, remotes: list[Remote | Publish]) -> list[str]:
    """Returns the URLs of the remotes, and refuses a place that is given twice or is the run's `own` store."""
    urls = [open_backend(each.url if isinstance(each, Remote) else each.url_or_folder).url for each in remotes]
    if own in urls:
        raise UsageError(f"{own} is the run's own store, so it cannot be a remote too")
    for url in urls:
        if urls.count(url) > 1:
            raise UsageError(f"{url} is given twice as a remote; give each remote its own folder or prefix")
    return urls

"""`Publish`: keeps plain files of the newest model in a folder, a bucket or a Hub repo."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, InitVar, dataclass

from casckpt._backends.options import Options, pickled
from casckpt._backends.urls import open_backend
from casckpt._base.display import as_constructed
from casckpt._files.export.jobs import ExportOptions
from casckpt._format.selection import Patterns
from casckpt._run.cadence import Cadence, Every
from casckpt._store.history.resolver import clean_tags

BEST = "best"


@dataclass(frozen=True)
class Publish:
    """Keeps files that load without casckpt up to date, in the background. Pass it in `Run(remotes=[...])`.

    Args:
        url_or_folder: a folder, `s3://...`, `gs://...`, `hf://...`, or a URL of fsspec's.
        every: publish every so many steps, or at most once in a duration, and at the end.
        tags: publish each step that gets one of these, which may be globs; "best" stands for each new best step.
            With neither this nor `every`, each save is published.
        only: paths or globs, as for `Store.export`.
        dtype: casts the floats, as in "bf16".
        format: "safetensors", "peft" or "torch".
        overwrite: replaces a published step that this run does not descend from.
        required: with False, its failures are only warnings.
        storage_options: settings and credentials for this URL alone, as in pandas.
    """

    url_or_folder: str | os.PathLike[str]
    _: KW_ONLY
    every: Every = None
    tags: str | Iterable[str] = ()
    only: Patterns | None = "model"
    dtype: object = None
    format: str = "safetensors"
    overwrite: bool = False
    required: bool = True
    storage_options: InitVar[Options | None] = None

    def __repr__(self) -> str:
        return as_constructed(self)

    def __reduce__(self) -> tuple[object, ...]:
        settings = dict(vars(self))
        return pickled(type(self), settings.pop("url_or_folder"), **settings)

    def __post_init__(self, storage_options: Options | None) -> None:
        backend = open_backend(self.url_or_folder, storage_options)
        if storage_options:
            object.__setattr__(self, "url_or_folder", backend.url)
        Cadence(self.every)
        object.__setattr__(self, "tags", _clean_patterns(self.tags))
        if isinstance(self.only, Iterator):  # It can be read only once.
            object.__setattr__(self, "only", list(self.only))
        ExportOptions(self.only, self.dtype, self.format)


def _clean_patterns(tags: str | Iterable[str] | None) -> tuple[str, ...]:
    if tags is None:
        return ()
    several = tags if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    return tuple(BEST if str(tag).strip().lower() == BEST else clean_tags([tag])[0] for tag in several)

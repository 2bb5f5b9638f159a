"""Refuses a start from step 0 in a place that shows signs of an earlier run."""

import re
import shlex
from collections.abc import Collection

from casckpt._backends.urls import split_query
from casckpt._base.errors import DamagedError, UsageError
from casckpt._format.names import HeartbeatName, LeaseName, writer_of
from casckpt._store.history.resolver import some
from casckpt._store.repo.repo import Repository

_CHECKPOINT_NAME = re.compile(
    r"(?i)(.*/)??((checkpoint|ckpt|iter|step|epoch|global_step)[-_=]?[0-9]+[^/]*/|[^/]+\.(pt|pth|ckpt|safetensors)$)"
)
_INNER_STORE = re.compile(r"(.+)/format/(casckpt-.*)?")


def refuse_earlier_work(repo: Repository, known_urls: Collection[str]) -> None:
    """Raises if the store has no steps, and yet does not look new. The run's other places may lie inside it."""
    repo.refresh(packs=False)
    if repo.manifests:  # Another run has started here, so this is the store that the user means.
        return
    _refuse_packs_without_steps(repo)
    address, query = split_query(repo.url)
    inner = [other for other, _ in map(split_query, known_urls) if len(other) > len(address)]
    paths = [
        path
        for path in repo.retrying(repo.backend.peek)
        if not any(f"{address}/{path}".startswith(f"{other}/") for other in inner)
    ]
    refusal = f"starting from step 0 is refused, as {repo.url} has no steps but holds"
    way_out = f"To start afresh, use an empty place such as {f'{address}/new{query}'!r}"
    for match in filter(None, map(_INNER_STORE.fullmatch, paths)):
        if f"{match[1]}/steps/" in paths:
            store = f"{address}/{match[1]}{query}"
            raise UsageError(f"{refusal} a store further down. To resume, use {store!r}. {way_out}")
    if found := sorted({match[0] for match in map(_CHECKPOINT_NAME.match, paths) if match}):
        raise UsageError(
            f"{refusal} checkpoints that casckpt did not write ({some(list(map(repr, found)))}). "
            f"To resume from one, take it in with `casckpt save {shlex.quote(repo.url)} PATH`. {way_out}"
        )


def _refuse_packs_without_steps(repo: Repository) -> None:
    """Refuses a half-copied store. A first save that was cut off differs by the lease or heartbeat that it left."""
    repo.refresh(manifests=False)
    if not (packs := repo.index.packs.keys() - repo.index.tombstoned):
        return
    signs = (LeaseName.parse(path) or HeartbeatName.parse(path) for path in repo.names("writers/"))
    writers = {sign.writer for sign in signs if sign}
    repo.refresh(packs=False)  # A writer that has ended since the last listing has committed.
    if not repo.manifests and not writers.issuperset(map(writer_of, packs)):
        raise DamagedError(
            f"starting from step 0 is refused, as {repo.url} holds packs and no steps, like an unfinished copy of a "
            f"store. Copy its `steps` folder too; or to start afresh, run `casckpt gc {shlex.quote(repo.url)}`"
        )

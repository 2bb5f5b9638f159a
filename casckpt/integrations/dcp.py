"""A store as the storage of `torch.distributed.checkpoint`: for its `save`, `async_save` and `load`."""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn_from_thread
from casckpt._base.units import parse_count
from casckpt._distributed.shared_lease import adopt, require_shared, write_under
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import Contents, Tensor
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.frame import typed
from casckpt._format.moments import MOMENT, torch_moments
from casckpt._format.names import ManifestName, clean_run_name
from casckpt._format.precision import parse_compact, warn_of_no_moments
from casckpt._state import build
from casckpt._state.boxes import Box
from casckpt._state.frameworks.torch.tensors import from_numpy
from casckpt._state.tensor_reader import TensorReader
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import prune
from casckpt._store.gc.room import make_room
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import History
from casckpt._store.history.commit import Draft, Lineage, clean_metrics
from casckpt._store.history.resolver import Ref, clean_tags, settled_history, split_ref
from casckpt._store.history.retention import Keep, Policy, best_rule, checked_keep
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import Reader, batched
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import LeaseRevokedError, Writer, writing
from casckpt.integrations import _dcp_tree

__all__ = ["StoreReader", "StoreWriter"]

Location = str | os.PathLike[str]

_READ_AT_A_TIME = 256 << 20


class _Invitation(NamedTuple):
    leader: str
    rank: int
    ranks: int
    base: ManifestName | None
    moments: set[str]
    """Which of the rank's items are moments. That may take the names of items that other ranks write to tell."""


class _Storage:
    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            raise UsageError(f"leave out checkpoint_id: {type(self).__name__}(path, step) already names the checkpoint")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan


class StoreWriter(_Storage, StorageWriter):
    """Saves one step into the folder `path`, which all ranks must see. Make a new writer for each save.

    The step has to be above the run's latest, unless `parent` names the step that training went back to.
    `keep` rotates the run afterwards. Metrics and tags are the coordinator's.
    `precision="compact"` keeps a few bits of the optimizer's moments.
    """

    def __init__(
        self,
        path: Location,
        step: int,
        *,
        run: str = "main",
        keep: Keep | None = None,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] = (),
        parent: Ref | None = None,
        threads: int | None = None,
        precision: Literal["compact"] | None = None,
    ) -> None:
        backend = open_backend(path)
        if not backend.folder:
            raise UsageError(f"StoreWriter needs a folder; save there, and push it to {backend.url}")
        # Only plain values until the save starts, as `async_save` may send the writer to another process.
        self._path, self._threads, self._keep = backend.url, thread_count(threads), checked_keep(keep)
        self._run, self._step = clean_run_name(run), parse_count(step, "the step", least=0)
        self._metrics, self._tags = clean_metrics(metrics), clean_tags(tags)
        self._parent = None if parent is None else split_ref(parent, self._run)
        self._precision = parse_compact(precision)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("StoreWriter commits all ranks' shards at once, so it needs use_collectives=True")

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise UsageError("StoreWriter needs a fresh plan for each save; leave enable_plan_caching off")
        moments = self._moments(plans)
        repo = self._repo = self._open()
        repo.retrying(partial(repo.backend.create, own=True))
        history = settled_history(repo, self._run)
        self._line = self._lineage(history)
        # DCP cannot start the ranks again on a full disk, so room is made ahead if the last step would not fit.
        if (last := self._line.last) and (room := repo.backend.free_bytes()) is not None and room < last.added_size:
            make_room(Collector(repo), self._run, Policy(self._keep, last) if last.run == self._run else None)
            history = history.updated(repo)
        # If a rank fails, DCP never calls `finish`; the lease then goes when this writer does.
        self._lease = ExitStack()
        self._writer = self._lease.enter_context(writing(repo))
        leader, base = self._writer.lease.writer, history.checkpoints[-1].copies[0].name if history.copies else None
        invitations = (_Invitation(leader, at, len(plans), base, own) for at, own in enumerate(moments))
        return [replace(plan, storage_data=invitation) for plan, invitation in zip(plans, invitations, strict=True)]

    def _moments(self, plans: list[SavePlan]) -> list[set[str]]:
        names = [{item.index.fqn for item in plan.items} for plan in plans]
        found = torch_moments(set().union(*names)) if self._precision else set()
        if self._precision and not found:
            warn_of_no_moments()
        return [own & found for own in names]

    def _lineage(self, history: History) -> Lineage:
        best = best_rule(self._keep)
        if not self._parent:
            way_out = "pass parent=STEP if training went back to that step, or give this run another name"
            return Lineage.without_resume(history, self._step, best, way_out)
        run, ref = self._parent
        source = history if run == self._run else settled_history(self._repo, run)
        return Lineage(history, resolver.resolve(source, ref).record, best)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        leader, rank, ranks, base, moments = plan.storage_data
        items = [(item.index.fqn, _dcp_tree.describe(item, planner)) for item in plan.items]
        for name, value in items:
            if name in moments and type(value) is Tensor:
                value.meta[MOMENT] = True
        draft = Draft(self._step, Contents(list(items)), precision=self._precision, is_part=True)
        bases = Bases(keeps_everything=self._keep is None)
        with closing(self._open()) as repo:
            require_shared(repo, leader)
            with suppress(DamagedError, NotFoundError):  # The step is then stored standalone.
                bases.follow(repo.contents(base) if base else Contents())
            added = write_under(repo, leader, rank, ranks, partial(draft.store, bases))
        return _done([WriteResult(item.index, added, seal_body(draft.rounded)) for item in plan.items[:1]])

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        parts = [result for of_rank in results for result in of_rank]
        trees = [parse_body(part.storage_data, one_rank=True).tree for part in parts]
        contents = Contents(_dcp_tree.joined(trees, metadata.state_dict_metadata, metadata.planner_data))
        draft = Draft(self._step, contents, self._metrics, self._tags, precision=self._precision, ranks=len(results))

        def fill(writer: Writer) -> Contents:
            self._require_whole(contents)
            adopt(writer, (part.size_in_bytes for part in parts))
            writer.require_lease()
            return contents

        with closing(self._repo) as repo:
            with self._lease:
                try:
                    self._line.commit(repo, draft, fill, self._writer)
                except LeaseRevokedError:  # DCP has no way to start the ranks again.
                    raise CasckptError(
                        f"step {self._step} may be incomplete, as a collector took its writer for dead; "
                        "save it again, with parent= naming the step before"
                    ) from None
            self._prune(repo)

    def _prune(self, repo: Repo) -> None:
        collector = Collector(repo)
        collector.expects_garbage = True
        try:
            prune(collector, History(self._run), Policy(self._keep, self._line.last))
        except CasckptError as error:
            warn_from_thread(f"old steps could not be rotated out of {repo.url} this time: {error}")

    def _require_whole(self, contents: Contents) -> None:
        try:
            parse_body(seal_body(contents))
        except DamagedError as error:
            raise UsageError(f"step {self._step} was not saved, as the ranks' shards do not fit: {error}") from None

    def _open(self) -> Repo:
        return Repo(open_backend(self._path), self._threads)


class StoreReader(_Storage, StorageReader):
    """Loads a step from a folder or URL, whether `StoreWriter` or `Run` saved it. Its number is in `step`.

    Raises `NotFoundError` at once if there is no such step. Values that were not plain data are stored as DCP
    pickled them; only with `allow_pickle` are they handed back to DCP, which unpickles them.
    """

    def __init__(
        self,
        path_or_url: Location,
        ref: Ref = "latest",
        *,
        run: str = "main",
        allow_pickle: bool = False,
        threads: int | None = None,
    ) -> None:
        repo = self._repo = Repo(open_backend(path_or_url), thread_count(threads))
        resolver.require_folder(repo)
        run, within = split_ref(ref, clean_run_name(run))
        history = settled_history(repo, run)
        if not history.checkpoints and run in repo.headers:
            raise resolver.lost_steps(repo, run)
        checkpoint = resolver.resolve_for_loading(history, within, None)
        self._copy, contents = checkpoint.open()
        self._label, self._allow_pickle = checkpoint.label, allow_pickle
        self._items = {name: (path, value) for name, path, value in _dcp_tree.flattened(contents.tree)}
        self.step = checkpoint.step

    def read_metadata(self) -> meta.Metadata:
        entries = {name: _entry(value) for name, (_, value) in self._items.items()}
        return meta.Metadata(entries, planner_data={name: path for name, (path, _) in self._items.items()})

    def set_up_storage_reader(self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        names = [item.storage_index.fqn for item in plan.items]
        if not self._allow_pickle and (pickled := [n for n in names if _dcp_tree.is_pickle(self._items[n][1])]):
            raise UsageError(
                f"DCP pickled {', '.join(pickled[:10])}, and loading a pickle can run any code; "
                "pass allow_pickle=True if you trust this store, or leave those entries out"
            )
        return replace(plan, storage_data=self._label)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(labels := {plan.storage_data for plan in plans}) > 1:
            raise UsageError(f"the ranks found different steps, {' and '.join(sorted(labels))}; name one")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        source = Reader(*self._copy)
        with closing(self._repo):
            tensors = (item for item in plan.items if item.type != LoadItemType.BYTE_IO)
            for batch in batched(tensors, self._size_of, _READ_AT_A_TIME):
                self._read_tensors(batch, planner, source)
            for item in (item for item in plan.items if item.type == LoadItemType.BYTE_IO):
                saved = self._items[item.storage_index.fqn][1]
                value = build(saved, source)
                planner.load_bytes(
                    item, io.BytesIO(value) if _dcp_tree.is_pickle(saved) else _dcp_tree.as_dcp_bytes(value)
                )
        return _done(None)

    def _tensor(self, item: ReadItem) -> Tensor:
        return typed(self._items[item.storage_index.fqn][1], Tensor)

    def _size_of(self, item: ReadItem) -> int:
        return int(item.lengths.numel() * ITEM_SIZES[self._tensor(item).dtype])

    def _read_tensors(self, items: list[ReadItem], planner: LoadPlanner, source: Reader) -> None:
        reader, saved = TensorReader(), list(map(self._tensor, items))
        boxes = [Box(tuple(item.storage_offsets), tuple(item.lengths)) for item in items]
        takes = list(map(reader.want, saved, boxes))
        reader.fetch(source)
        for item, tensor, take in zip(items, saved, takes, strict=True):
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(from_numpy(take(), tensor.dtype)))


def _entry(value: Any) -> Any:
    if not _dcp_tree.is_torch_tensor(value):
        return meta.BytesStorageMetadata()
    # One chunk, however it was sharded: any box of it can be read.
    size = torch.Size(value.shape)
    chunk = meta.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return meta.TensorStorageMetadata(meta.TensorProperties(getattr(torch, value.dtype)), size, [chunk])


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future

"""A store as the storage of `torch.distributed.checkpoint`: for its `save`, `async_save` and `load`."""

import io
import os
import secrets
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import CasckptError, UsageError, warn_from_thread
from casckpt._base.units import parse_count
from casckpt._distributed.connection import Connection
from casckpt._distributed.rendezvous import Rendezvous, torch_rendezvous
from casckpt._format.contents import Contents, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.frame import typed
from casckpt._format.moments import MOMENT, torch_moments
from casckpt._format.names import clean_run_name
from casckpt._format.precision import parse_compact, warn_of_no_moments
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.earlier_work import refuse_earlier_work
from casckpt._run.push.remote import Remotes, as_remotes
from casckpt._run.snapshot import Snapshot
from casckpt._state import build
from casckpt._state.boxes import Box
from casckpt._state.frameworks.torch.dtensors import Tile
from casckpt._state.frameworks.torch.tensors import from_numpy
from casckpt._state.tensor_reader import TensorReader
from casckpt._store.history import resolver
from casckpt._store.history.commit import Draft, Lineage, clean_metrics
from casckpt._store.history.history import History
from casckpt._store.history.resolver import Ref, clean_tags, resolve, settled_history, split_ref
from casckpt._store.history.retention import Keep, best_rule, checked_keep
from casckpt._store.repo.chunks import batched
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt.integrations import _dcp_tree

__all__ = ["StoreReader", "StoreWriter"]

Location = str | os.PathLike[str]

_READ_AT_A_TIME = 256 << 20


class _Layout(NamedTuple):
    """The order of the state's items, and how they nest. DCP's coordinator knows it, and the first rank needs it."""

    order: dict[str, None]
    paths: dict[str, Any]

    def join(self, parts: list[Contents]) -> Contents:
        return Contents(_dcp_tree.joined((part.tree for part in parts), self.order, self.paths))


class _Assignment(NamedTuple):
    """What DCP's coordinator tells a rank, so that it can save together with the others."""

    label: str
    rank: int
    ranks: int
    moments: set[str]
    """Which of the rank's items are moments. That may take the names of items that other ranks write to tell."""
    layout: _Layout


class _Storage:
    """What the writer and the reader do alike: they take no `checkpoint_id`."""

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            raise UsageError(f"leave out checkpoint_id: {type(self).__name__}(path, step) already names the checkpoint")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return False


class StoreWriter(_Storage, StorageWriter):
    """Saves one step into the folder `path`, and pushes it to `remotes`. Make a new writer for each save.

    All ranks must see the same folder, or else have a remote in common.
    The step has to be above the run's latest, unless `parent` names the step that training went back to.
    `keep` rotates the run afterwards. The ranks' metrics and tags are joined, as by `Run.save`.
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
        remotes: Remotes = (),
    ) -> None:
        backend = open_backend(path)
        if not backend.folder:
            raise UsageError(f"StoreWriter needs a folder; pass {backend.url!r} in remotes=[...]")
        # Only plain values until the save starts, as `async_save` may send the writer to another process.
        self._path = backend.url
        self._threads = thread_count(threads)
        self._keep = checked_keep(keep)
        self._run, self._step = clean_run_name(run), parse_count(step, "the step", least=0)
        self._metrics, self._tags = clean_metrics(metrics), clean_tags(tags)
        self._parent = None if parent is None else split_ref(parent, self._run)
        self._precision = parse_compact(precision)
        self._remotes = as_remotes(remotes)
        self._shapes: dict[str, torch.Size] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuses a save without collectives."""
        if not kwargs.get("use_collectives", True):
            raise UsageError("StoreWriter commits all ranks' shards at once, so it needs use_collectives=True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Hides the shape of each sharded tensor from the planner, which then does not check how its shards fit.

        It has only one box for each shard, so it would refuse strided ones as overlapping. The commit checks instead.
        """
        shards = (item for item in plan.items if item.type == WriteItemType.SHARD)
        shapes = {item.index.fqn: item.tensor_data.size for item in shards if item.tensor_data}
        return replace(_with_shapes(plan, dict.fromkeys(shapes, torch.Size())), storage_data=shapes)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Gives the tensors their shapes back, and each rank its assignment."""
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise UsageError("StoreWriter needs a fresh plan for each save; leave enable_plan_caching off")
        self._shapes = dict(ChainMap(*(plan.storage_data for plan in plans)))
        plans = [_with_shapes(plan, plan.storage_data) for plan in plans]
        order = dict.fromkeys(item.index.fqn for plan in plans for item in plan.items)
        paths = dict(ChainMap(*(plan.planner_data for plan in plans if isinstance(plan.planner_data, dict))))
        layouts = [_Layout(order, paths), *[_Layout({}, {})] * (len(plans) - 1)]
        label = secrets.token_hex(8)
        return [
            replace(plan, storage_data=_Assignment(label, rank, len(plans), moments, layout))
            for rank, (plan, moments, layout) in enumerate(zip(plans, self._moments(plans), layouts, strict=True))
        ]

    def _moments(self, plans: list[SavePlan]) -> list[set[str]]:
        """Returns for each rank the names of its items that are an optimizer's moments, if those are rounded."""
        names = [{item.index.fqn for item in plan.items} for plan in plans]
        found = torch_moments(set().union(*names)) if self._precision else set()
        if self._precision and not found:
            warn_of_no_moments()
        return [own & found for own in names]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Saves, commits and pushes the step, together with the other ranks."""
        label, rank, ranks, moments, layout = plan.storage_data

        def take() -> Snapshot:
            items: list[Tree] = []
            for item in plan.items:
                name, value = item.index.fqn, _dcp_tree.describe(item, planner)
                if name in moments and type(value) is Tensor:
                    value = replace(value, meta={**value.meta, MOMENT: True})
                items.append((name, value))
            contents = Contents(items)
            draft = Draft(self._step, contents, self._metrics, self._tags, None, self._precision, ranks, is_part=True)
            return Snapshot(draft, has_shards=ranks > 1, is_last=True)

        with self._checkpointer(torch_rendezvous(rank, list(range(ranks)), label)) as checkpointer:
            checkpointer.coordinator.merge = layout.join
            refusal = checkpointer.save(take, partial(self._lineage, checkpointer))
            try:
                checkpointer.close()
            except CasckptError as error:
                if self._remotes:
                    raise
                warn_from_thread(f"step {self._step} is saved, but {error}")
        if refusal:
            raise refusal
        return _done([])

    def _checkpointer(self, group: Rendezvous | None) -> Checkpointer:
        try:
            return Checkpointer(
                self._path, self._run, keep=self._keep, remotes=self._remotes, threads=self._threads, group=group
            )
        except Exception as error:
            if group:  # Or the others would wait for this rank.
                connection = Connection(group, self._run, lambda: False)
                connection.join()
                connection.leave(f"on rank {group.rank}: {error}")
            raise

    def _lineage(self, checkpointer: Checkpointer, history: History, step: int) -> Lineage:
        """Goes on from the step that training went back to, or else from the latest."""
        if not self._parent:
            way_out = "pass parent=STEP if training went back to that step, or give this run another name"
            return Lineage.without_resume(history, step, best_rule(self._keep), way_out)
        run, ref = self._parent
        start = checkpointer.finder.find(run, lambda source: resolve(source, ref), ref)[1]
        return Lineage(history, start.record, best_rule(self._keep))

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        """Corrects the shapes in the metadata, which `dcp.save` returns. The step is committed already."""
        for name, shape in self._shapes.items():
            typed(metadata.state_dict_metadata[name], meta.TensorStorageMetadata).size = shape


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
        repo = self._repo = Repository(open_backend(path_or_url), thread_count(threads))
        resolver.require_folder(repo)
        run, within = split_ref(ref, clean_run_name(run))
        history = settled_history(repo, run)
        if not history.checkpoints and run in repo.headers:
            raise resolver.lost_steps(repo, run)
        if not history.checkpoints and within == "latest":  # The script takes NotFoundError for a first start.
            refuse_earlier_work(repo, [])
        checkpoint = resolver.resolve_for_loading(history, within, None)
        self._copy, contents = checkpoint.open()
        self._label = checkpoint.label
        self._allow_pickle = allow_pickle
        self._items = {name: (path, value) for name, path, value in _dcp_tree.flattened(contents.tree)}
        self.step = checkpoint.step

    def read_metadata(self) -> meta.Metadata:
        """Describes the step's items as DCP's planner would name them."""
        entries = {name: _metadata_of(value) for name, (_, value) in self._items.items()}
        return meta.Metadata(entries, planner_data={name: path for name, (path, _) in self._items.items()})

    def set_up_storage_reader(self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Does nothing, as the step was opened when the reader was made."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Refuses pickled values unless they are allowed, and notes which step this rank has found."""
        names = [item.storage_index.fqn for item in plan.items]
        if not self._allow_pickle and (pickled := [n for n in names if _dcp_tree.is_pickle(self._items[n][1])]):
            raise UsageError(
                f"DCP pickled {', '.join(pickled[:10])}, and loading a pickle can run any code; "
                "pass allow_pickle=True if you trust this store, or leave those entries out"
            )
        return replace(plan, storage_data=self._label)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Raises unless all ranks have found the same step."""
        if len(labels := {plan.storage_data for plan in plans}) > 1:
            raise UsageError(f"the ranks found different steps, {' and '.join(sorted(labels))}; name one")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Reads and checks this rank's items, and hands them to the planner."""
        source = ChunkReader([self._copy])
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

    def _read_tensors(self, items: list[ReadItem], planner: LoadPlanner, source: ChunkReader) -> None:
        reader = TensorReader()
        fills = [self._want(item, planner, reader) for item in items]
        reader.fetch(source)
        for fill in fills:
            fill()

    def _want(self, item: ReadItem, planner: LoadPlanner, reader: TensorReader) -> Callable[[], None]:
        """Returns what fills the item, once `reader` has fetched it."""
        saved, box = self._tensor(item), Box(tuple(item.storage_offsets), tuple(item.lengths))
        held: tuple[Tile, ...] = (Tile(box, Box.whole(box.shape)),)
        shard = _dcp_tree.shard_of(planner, item.dest_index.fqn)
        if shard and tuple(shard[0].shape) == box.shape:
            held = shard[1]
        takes = [(tile, reader.want(saved, tile.box)) for tile in held]

        def fill() -> None:
            target = planner.resolve_tensor(item).detach()
            for tile, take in takes:
                target[tile.local.slices()].copy_(from_numpy(take(), saved.dtype))
            planner.commit_tensor(item, target)

        return fill


def _with_shapes(plan: SavePlan, shapes: Mapping[str, torch.Size]) -> SavePlan:
    items = [
        replace(item, tensor_data=replace(item.tensor_data, size=shapes[item.index.fqn]))
        if item.tensor_data and item.index.fqn in shapes
        else item
        for item in plan.items
    ]
    return replace(plan, items=items)


def _metadata_of(value: Any) -> Any:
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

"""Lightning's sharding strategies bypass `CheckpointIO`. They write and read their own files, in a scratch folder."""

import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from casckpt._base.errors import CasckptWarning, UsageError
from casckpt._run.push.remote import Location
from casckpt._run.resume import ResumeRequest, Source
from casckpt._store.history.resolver import Ref
from casckpt.integrations._lightning_data import refuse_storage_options
from casckpt.integrations._lightning_pointers import PointerIndex, real_path
from casckpt.integrations._lightning_resume import LoadedStep, PointerResume
from casckpt.integrations._lightning_trainer import exit_as_terminated, retune_after_loading
from casckpt.integrations._node_files import NodeFiles
from casckpt.integrations._nodes import Nodes, waiting_for_all

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy

_SCRATCH_FOLDER = ".casckpt-{}.shards"
_CHECKPOINT = "checkpoint.ckpt"


class ShardedCheckpoints:
    """Replaces a strategy's methods that save, load and remove a checkpoint. Every rank makes every call."""

    def __init__(self, strategy: "ParallelStrategy", index: PointerIndex, resume: PointerResume) -> None:
        if not hasattr(strategy, "local_rank"):
            raise UsageError(
                f"strategy must be the object that the Trainer is given, such as FSDPStrategy(), not {strategy!r:.100}"
            )
        self._strategy = strategy
        self._index, self._resume, self._run = index, resume, index.run
        self._has_found_nodes = False
        self._provisional: str | None = None
        """The pointer that `write_pointers` chose before the nodes had met."""
        # The strategy's own methods stay within reach on its class.
        vars(strategy).update(
            save_checkpoint=self.save, load_checkpoint=self.load, remove_checkpoint=self.remove, teardown=self.teardown
        )

    @property
    def _is_leader(self) -> bool:
        return self._strategy.local_rank == 0

    def write_pointers(self, dirpath: Location, ref: Ref, source: Source) -> str | None:
        """Writes the run's pointer files, and returns the one to resume from.

        The ranks start within `fit`. Before that a node is alone, and cannot see a step whose parts are still on the
        others. So `load` chooses again, on all nodes together, and gives the warnings then.
        """
        is_fork = ResumeRequest.of(self._run.name, ref, source).run != self._run.name
        if is_fork or getattr(self._strategy, "num_nodes", 1) == 1 or self._run.nodes.group:
            return self._resume.write_pointers(dirpath, ref, source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CasckptWarning)
            self._provisional = self._resume.write_pointers(dirpath, ref, source)
        return self._provisional

    def _find_nodes(self) -> None:
        """Has the nodes' leaders share one run, where each process has had its own so far."""
        if not self._has_found_nodes and self._strategy.world_size > 1:
            nodes = Nodes.find(self._is_leader, getattr(self._strategy, "config", None))
            if nodes.group:
                self._index.close()
            self._run.nodes = nodes
            self._has_found_nodes = True

    def save(self, checkpoint: dict[str, Any], filepath: Location, storage_options: Any = None) -> None:
        """Has the strategy write its files, and each node's leader store them."""
        refuse_storage_options(storage_options)
        self._find_nodes()
        path = Path(self._strategy.broadcast(real_path(filepath)))
        if self._is_leader:
            for leftover in path.parent.glob(_SCRATCH_FOLDER.format("*")):
                shutil.rmtree(leftover, ignore_errors=True)
        with self._scratch_folder(path.parent) as folder:
            folder.mkdir(parents=True, exist_ok=True)
            type(self._strategy).save_checkpoint(self._strategy, dict(checkpoint), folder / _CHECKPOINT)
            self._strategy.barrier()
            with waiting_for_all():
                if self._is_leader:
                    self._index.save(path, checkpoint, {}, self._run.nodes.own_files(folder))

    def load(self, checkpoint_path: Location, **options: Any) -> dict[str, Any]:
        """Restores the step's files once for each disk, and has the strategy load them."""
        self._find_nodes()
        with waiting_for_all():
            found: Any = self._find_step(checkpoint_path) if self._is_leader else None
        ref, intent, built_with = self._strategy.broadcast(found and (found.ref, found.intent, found.built_with))
        retune_after_loading(intent, built_with)
        self._provisional = None
        source = self._resume.source_of(checkpoint_path)
        with self._scratch_folder(Path(real_path(checkpoint_path)).parent) as folder:
            with waiting_for_all():
                if self._is_leader:
                    self._restore_files(ref, source, folder)
            self._run.serve_missing_items({folder: [ref]}, source)
            try:
                return type(self._strategy).load_checkpoint(self._strategy, folder / _CHECKPOINT, **options)
            finally:
                self._run.serve_missing_items({}, None)

    def _find_step(self, path: Location) -> LoadedStep | None:
        """Returns the pointer's step on the first node. Every node's leader calls this."""
        index, nodes = self._index, self._run.nodes
        if nodes.group:
            if nodes.first(os.fspath(path) == self._provisional):
                path = self._resume.write_pointers(index.dirpath or Path(path).parent) or path
            index.pointers()
            with nodes.together():  # A node may need files that another has not pushed yet.
                self._run.checkpointer.wait()
        with nodes.together():
            found = self._resume.load(path) if nodes.is_first else None
        index.step = nodes.first(index.step)
        return found

    def _restore_files(self, ref: str, source: str | None, folder: Path) -> None:
        """Writes this node's share. If some nodes share a disk, one of each disk writes all the files instead."""
        nodes = self._run.nodes
        is_ours = nodes.is_first and _create(folder)
        nodes.gather(None)  # The first node has had its turn.
        is_ours = is_ours or _create(folder)
        files = nodes.files if all(nodes.gather(is_ours)) else NodeFiles()
        with nodes.together():
            if is_ours:
                files.restore(self._run.checkpointer.reader_of(source), ref, folder)

    def remove(self, filepath: Location) -> None:
        if self._is_leader:
            self._index.remove(filepath)

    def teardown(self) -> None:
        try:
            type(self._strategy).teardown(self._strategy)
        finally:
            exit_as_terminated()
            self._index.close()

    @contextmanager
    def _scratch_folder(self, parent: Path) -> Iterator[Path]:
        """Yields a new path that is the same on all ranks, and removes that folder afterwards."""
        strategy = self._strategy
        strategy.barrier()
        folder = Path(strategy.broadcast(str(parent / _SCRATCH_FOLDER.format(secrets.token_hex(6)))))
        # A strategy that gathers its state into one file has its plugin write that, and None means Lightning's own.
        plugin, strategy._checkpoint_io = strategy._checkpoint_io, None
        try:
            yield folder
            strategy.barrier()
        finally:
            strategy._checkpoint_io = plugin
            if self._is_leader:
                shutil.rmtree(folder, ignore_errors=True)


def _create(folder: Path) -> bool:
    """Makes a folder, and returns whether it is new. Of the nodes that share a disk, only one can succeed."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        return True
    return False

"""Lightning's sharding strategies bypass `CheckpointIO`. They write and read their own files, in a passing folder."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from casckpt._run.reading import RunReader
from casckpt.integrations._node_files import MissingItems, NodeFiles
from casckpt.integrations._nodes import Files, Nodes, waiting_for_all

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy

_PASSING, _CHECKPOINT = ".casckpt-{}.shards", "checkpoint.ckpt"


class Shards:
    """Keeps the strategy's own way to save and load. Every rank makes every call, once the ranks have started."""

    def __init__(self, strategy: "ParallelStrategy") -> None:
        self.strategy, self._save, self._load = strategy, strategy.save_checkpoint, strategy.load_checkpoint

    @property
    def is_leader(self) -> bool:
        return self.strategy.local_rank == 0

    @cached_property
    def nodes(self) -> Nodes:
        zero_config = getattr(self.strategy, "config", None)
        return Nodes.find(self.is_leader, zero_config) if self.strategy.world_size > 1 else Nodes()

    @contextmanager
    def written(self, checkpoint: dict[str, Any], parent: Path) -> Iterator[Files]:
        """Has the strategy write the checkpoint, and yields to each leader the files that it is to store."""
        for leftover in parent.glob(_PASSING.format("*")) if self.is_leader else ():
            shutil.rmtree(leftover, ignore_errors=True)
        with self._passing_folder(parent) as folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._save(checkpoint, folder / _CHECKPOINT)
            self.strategy.barrier()
            with waiting_for_all():
                yield self.nodes.own_files(folder) if self.is_leader else {}

    def read(
        self, reader: Callable[[], RunReader], ref: str, missing: MissingItems, parent: Path, **options: Any
    ) -> dict[str, Any]:
        """Restores the step once for each disk, and has the strategy load what that wrote."""
        nodes = self.nodes
        with self._passing_folder(parent) as folder:
            with waiting_for_all():
                if self.is_leader:
                    is_ours = nodes.is_first and _claim(folder)
                    nodes.gather(None)
                    is_ours = is_ours or _claim(folder)
                    files = nodes.files if all(nodes.gather(is_ours)) else NodeFiles()
                    with nodes.together():
                        if is_ours:
                            files.restore(reader(), ref, folder)
            missing.serve({folder: [ref]} if nodes.files.elsewhere else {})
            try:
                return self._load(folder / _CHECKPOINT, **options)
            finally:
                missing.serve({})

    @contextmanager
    def _passing_folder(self, parent: Path) -> Iterator[Path]:
        strategy = self.strategy
        strategy.barrier()
        folder = Path(strategy.broadcast(str(parent / _PASSING.format(secrets.token_hex(6)))))
        # A strategy that gathers its state into one file has its plugin write that, and None means Lightning's own.
        plugin, strategy._checkpoint_io = strategy._checkpoint_io, None
        try:
            yield folder
            strategy.barrier()
        finally:
            strategy._checkpoint_io = plugin
            if self.is_leader:
                shutil.rmtree(folder, ignore_errors=True)


def _claim(folder: Path) -> bool:
    """Of the nodes that share a disk, only one can make the folder."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        return True
    return False

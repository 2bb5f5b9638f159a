"""A trainer's checkpoint folder, of which each node may hold only what its own ranks wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from casckpt._base.errors import CasckptError
from casckpt._files.formats import dcp
from casckpt._state import PerRank

T = TypeVar("T")
Files = dict[str, Path | PerRank[Path]]


class Nodes:
    """One process of each node, its leader, stores and restores that node's files. Leaders make every call together.

    `group` is for their `Run`, and None where there is only one.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group

    @classmethod
    def find(cls, is_leader: bool) -> "Nodes":
        """Every rank calls this."""
        leaders = [rank for rank, leads in enumerate(cls(dist.group.WORLD).gather(is_leader)) if leads]
        group = dist.new_group(leaders) if len(leaders) > 1 else None
        return cls(group if is_leader else None)

    @property
    def is_first(self) -> bool:
        return not self.group or dist.get_rank(self.group) == 0

    def gather(self, value: T) -> list[T]:
        if not self.group:
            return [value]
        values = [value] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    def first(self, value: T) -> T:
        """The first node's value, where all have to act on the same."""
        return self.gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends once every node has done the block. If it raised on any, it raises on all."""
        failure = None
        try:
            yield
        except CasckptError as error:
            failure = error
        if failure := next(filter(None, self.gather(failure)), None):
            raise failure

    def own_files(self, folder: Path) -> Files:
        """For `files=`: what this node has in the folder, and no earlier node has."""
        whole: Files = {path.name: path for path in folder.iterdir()} if folder.exists() else {}
        if not self.group:
            return whole
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        earlier = set().union(*self.gather(set(files))[: dist.get_rank(self.group)])
        # DCP writes its metadata on the first node alone. Without it, the others could not find their tensors.
        described = {name: path for name, path in files.items() if path.name == dcp.METADATA and self.is_first}
        metadata = self.first({name: path.read_bytes() for name, path in described.items()})
        if self.is_first:
            return whole
        own = {name: path for name, path in files.items() if name not in earlier}
        sharded = {path.parent for path in own.values() if path.suffix == dcp.SUFFIX}
        for name, content in metadata.items():
            if (path := folder / name).parent in sharded:
                if not path.exists():
                    path.write_bytes(content)
                own[name] = path
        return {name: PerRank(path) for name, path in own.items()}

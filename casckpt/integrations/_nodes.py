"""A trainer's checkpoint folder, of which each node may hold only what its own ranks wrote."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from casckpt._base.errors import CasckptError, as_casckpt_error
from casckpt._distributed.connection import Connection
from casckpt._distributed.rendezvous import WORLD, find_rendezvous
from casckpt._files.formats import dcp
from casckpt._state import PerRank
from casckpt.integrations._node_files import NodeFiles, is_placeholder

T = TypeVar("T")
Files = dict[str, Path | PerRank[Path]]


@contextmanager
def waiting_for_all(group: object = WORLD, name: str = "ranks") -> Iterator[None]:
    """Ends once every rank has done the block, or raises as soon as one has failed in it.

    A collective would time out while a leader downloads or pushes. This waits for as long as the others are alive.
    One block inside another needs a `name` of its own.
    """
    if not (rendezvous := find_rendezvous(group)):
        yield
        return
    connection = Connection(rendezvous, f"waiting for all {name}", lambda: False)
    connection.join()
    try:
        yield
        if connection.rank:
            connection.send("done", 0, None)
            connection.receive("done", 0)
        else:
            for rank in connection.peers:
                connection.receive("done", rank)
            for rank in connection.peers:
                connection.send("done", rank, None)
    except Exception as error:
        connection.leave(f"on rank {dist.get_rank()}: {as_casckpt_error(error)}")
        raise
    finally:
        connection.leave()


class Nodes:
    """One process of each node, its leader, stores and restores that node's files. Leaders make every call together.

    `group` is for their `Run`, and None where there is only one.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, files: NodeFiles | None = None) -> None:
        self.group = group
        self.files = files or NodeFiles()

    @classmethod
    def find(cls, is_leader: bool, zero_config: Any) -> "Nodes":
        """Finds the leaders, and the ranks that other nodes restore for. Every rank calls this."""
        here = socket.gethostname()
        ranks = cls(dist.group.WORLD).gather((is_leader, here))
        leaders = {rank: host for rank, (leads, host) in enumerate(ranks) if leads}
        group = dist.new_group(list(leaders)) if len(leaders) > 1 else None
        other_hosts = set(leaders.values()) - {here} if len(leaders) > 1 else set()
        elsewhere = frozenset(rank for rank, (_, host) in enumerate(ranks) if host in other_hosts)
        return cls(group if is_leader else None, NodeFiles(len(ranks), elsewhere, zero_config))

    @property
    def is_first(self) -> bool:
        return not self.group or dist.get_rank(self.group) == 0

    def gather(self, value: T) -> list[T]:
        """Returns every node's value."""
        if not self.group:
            return [value]
        values = [value] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    def first(self, value: T) -> T:
        """Returns the first node's value, for when all have to act on the same."""
        return self.gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends once every node has done the block. If it raised on any, it raises on all."""
        failure = None
        with waiting_for_all(self.group, "nodes"):
            try:
                yield
            except CasckptError as error:
                failure = error
        if failure := next(filter(None, self.gather(failure)), None):
            raise failure

    def own_files(self, folder: Path) -> Files:
        """Returns, for `files=`, what this node has in the folder and no earlier node has."""
        if not self.group:
            return {path.name: path for path in folder.iterdir()} if folder.exists() else {}
        paths = (path for path in folder.rglob("*") if path.is_file() and not is_placeholder(path))
        files = {path.relative_to(folder).as_posix(): path for path in paths}
        earlier = set().union(*self.gather(set(files))[: dist.get_rank(self.group)])
        # DCP writes its metadata on the first node alone. Without it, the others could not find their tensors.
        described = {name: path for name, path in files.items() if path.name == dcp.METADATA and self.is_first}
        metadata = self.first({name: path.read_bytes() for name, path in described.items()})
        if self.is_first:
            return dict(files)
        own = {name: path for name, path in files.items() if name not in earlier}
        sharded = {path.parent for path in own.values() if path.suffix == dcp.SUFFIX}
        for name, content in metadata.items():
            if (path := folder / name).parent in sharded:
                if not path.exists():
                    path.write_bytes(content)
                own[name] = path
        return {name: PerRank(path) for name, path in own.items()}

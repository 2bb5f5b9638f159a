"""Gives each node the files of a trainer's step that its ranks read, and not the shards of all the others."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from casckpt._base.errors import NotFoundError
from casckpt._files import restore
from casckpt._format.contents import Fetcher, File
from casckpt._run.reading import RunReader
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step

_DCP_FILE = re.compile(r"(?s).*/__(\d{1,9})_\d+\.distcp")
_ZERO_FILE = re.compile(r"(?s)(.*zero_pp_rank_)(\d{1,9})_mp_rank_00(_(?:optim|model)_states\.pt)")


@dataclass(frozen=True)
class NodeFiles:
    """Chooses a node's files. The default is for a node that serves all ranks."""

    ranks: int = 1
    elsewhere: frozenset[int] = frozenset()
    """The ranks for which another node restores."""
    zero_config: Any = None
    """DeepSpeed's, if the job has one."""

    def write(self, files: Sequence[File], fetcher: Fetcher, folder: Path) -> None:
        """Writes the node's share of the files. Another's that is in the folder may be stale, so it is written too."""
        writers = {file.path: int(name[1]) % self.ranks for file in files if (name := _DCP_FILE.fullmatch(file.path))}
        partitions = self._zero_writers(files)
        others = {path for path, rank in (writers | partitions).items() if rank in self.elsewhere}
        chosen = [file for file in files if file.path not in others or (folder / file.path).exists()]
        restore(chosen, fetcher, folder, overwrite=True)
        for path in others & partitions.keys():
            (folder / path).touch()  # DeepSpeed requires that they exist, but does not open them.

    def _zero_writers(self, files: Sequence[File]) -> dict[str, int]:
        """Returns the rank that wrote each ZeRO partition. Its number tells that only if there is one for each rank."""
        if not self.zero_config or self.zero_config.get("zero_optimization", {}).get("elastic_checkpoint"):
            return {}
        names = [name for file in files if (name := _ZERO_FILE.fullmatch(file.path))]
        series = Counter(name.group(1, 3) for name in names)
        return {name[0]: int(name[2]) for name in names if series[name.group(1, 3)] == self.ranks}

    def restore(self, reader: RunReader, ref: str, folder: Path) -> None:
        """Finds a step, and writes the node's share of its files."""

        def write_step(history: History, checkpoint: Checkpoint) -> None:
            _, contents, chunks = open_step(checkpoint)
            if not contents.files:
                raise NotFoundError(f"step {checkpoint.step} holds no files, so it is not a trainer's")
            self.write(contents.files, chunks, folder)

        reader.read(ref, write_step)


def is_placeholder(path: Path) -> bool:
    """Returns whether it is the empty file that stands for another node's ZeRO partition. That is never stored."""
    return bool(_ZERO_FILE.fullmatch(path.name)) and not path.stat().st_size

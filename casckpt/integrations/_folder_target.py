"""Restores a step's files into a trainer's checkpoint folder, as the target of a resume."""

from collections.abc import Callable
from pathlib import Path

from casckpt._base.errors import NotFoundError
from casckpt._format.contents import Blob, Contents
from casckpt._format.selection import Selection
from casckpt._format.tables import Extent
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.config import require_same_config
from casckpt._run.resume import ResumeRequest
from casckpt._store.history.checkpoints import Copy
from casckpt._store.repo.repo import Repository
from casckpt.integrations._node_files import NodeFiles


class FolderTarget:
    """Writes the files as it reads them. So a step with a damaged file is passed over, like any other."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        request: ResumeRequest,
        allowed: Selection | None,
        folder_for: Callable[[int], Path],
        node: NodeFiles,
    ) -> None:
        """`allowed` names the fields of the config that may differ. `folder_for` is given the step's number."""
        self.request = request
        self.restored: Contents | None = None
        self.ref = ""
        """Names the step that was written."""
        self._checkpointer, self._allowed, self._folder_for, self._node = checkpointer, allowed, folder_for, node

    def plan(self, contents: Contents) -> None:
        require_same_config(contents.config, self._checkpointer.config, self._allowed)
        if not contents.files:
            raise NotFoundError(f"that step of run {self.request.run!r} holds no files, so it is not a trainer's")
        self._contents = contents

    def missing_extents(self) -> list[Extent]:
        return []

    def needed_blobs(self) -> list[Blob]:
        return []

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        reader = self._checkpointer.finder.reader(copy, disk)
        self._node.write(self._contents.files, reader, self._folder_for(copy.name.step))
        self.ref = f"{copy.name.run}:{copy.name.step}@{copy.name.author[:6]}"

    def apply(self) -> None:
        self.restored = self._contents

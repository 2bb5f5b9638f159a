"""Files that several ranks give under one name. Each that differs from the first is kept, under a name of its own."""

import re
from collections.abc import Sequence
from dataclasses import replace

from casckpt._base.errors import UsageError
from casckpt._format.contents import File

_MARK = ".casckpt-rank-"
_MARKED = re.compile(rf"(?s)(.+){re.escape(_MARK)}([0-9]{{1,9}})")


def join_files(by_rank: Sequence[Sequence[File]]) -> list[File]:
    """Returns the stored files of all ranks, sorted by path. The lowest rank that has a name keeps it."""
    joined: dict[str, File] = {}
    for rank, files in enumerate(by_rank):
        for file in files:
            while _content(joined.setdefault(file.path, file)) != _content(file):
                file = replace(file, path=f"{file.path}{_MARK}{rank}")
    return sorted(joined.values(), key=lambda file: file.path)


def _content(file: File) -> object:
    """Returns a value that is equal for two stored files with the same bytes or link."""
    if not file.rest:
        return file.link
    spans = [(span.offset, span.tensor.pieces[0].blob.stored) for span in file.spans]
    return [blob.stored for blob in file.rest], spans


def files_of_rank(files: list[File], saved_by: int, rank: int, ranks: int) -> list[File]:
    """Returns the files that one of `ranks` restores: each name once, in its own version. One process gets all."""
    by_path = {file.path: file for file in files}
    marks = [mark for file in files if (mark := _MARKED.fullmatch(file.path)) and mark[1] in by_path]
    if not marks or saved_by == 1 or ranks == 1:
        return files
    if ranks != saved_by:
        raise UsageError(
            f"the file {marks[0][1]!r} differs between the {saved_by} ranks that saved it, so {ranks} cannot share it "
            "out; Store.restore writes every rank's"
        )
    for mark in marks:
        file = by_path.pop(mark[0])
        if int(mark[2]) == rank:
            by_path[mark[1]] = replace(file, path=mark[1])
    return list(by_path.values())

"""Reading and writing the objects that hold tag marks."""

from collections.abc import Callable

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.record import Record
from casckpt._format.tag import MARK, MarkName, TagMark, mark_digest, parse_mark, seal_mark
from casckpt._store.repo.repo import Repository


def read_mark(repo: Repository, name: MarkName) -> tuple[str, TagMark] | None:
    """Its tag and its mark. None if it is damaged, or has gone."""
    cache = repo.cache.marks
    if name.path not in cache:
        try:
            cache[name.path] = parse_mark(name, repo.get(name.path, 0, MARK.limit + 1))
        except NotFoundError:
            return None
        except DamagedError:
            cache[name.path] = None
    return cache[name.path]


def put_mark(repo: Repository, record: Record, tag: str, mark: TagMark, new_id: Callable[[], str]) -> None:
    """Marks the checkpoint that `record` describes. The caller holds the lease that `new_id` names."""

    def attempt() -> MarkName:
        name = MarkName(record.run, record.sequence, record.step, record.author, mark_digest(tag, mark), new_id())
        repo.backend.put(name.path, [seal_mark(name, tag, mark)])
        return name

    name = repo.retrying(attempt)
    repo.cache.marks[name.path] = tag, mark
    repo.note_objects([name])

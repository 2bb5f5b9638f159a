"""Reads each blob from a node's own disk where that has it, and otherwise from the store that has the step."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from casckpt._base.errors import DamagedError
from casckpt._format.contents import Blob, Buffer
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo


class NearestFirst:
    """A `Fetcher`. Damage on the disk is no error, as long as the other store is sound."""

    def __init__(self, disk: Repo, far: Reader) -> None:
        disk.refresh(manifests=False)
        disk.read_indexes()
        self._near, self._far = Reader(disk), far

    def fill(self, jobs: Sequence[tuple[Blob, memoryview]]) -> None:
        near = [job for job in jobs if self._is_near(job[0])]
        far = [job for job in jobs if not self._is_near(job[0])]
        try:
            self._near.fill(near)
        except DamagedError:
            far += near
        self._far.fill(far)

    def stream(self, blobs: Sequence[Blob]) -> Iterator[Buffer]:
        for is_near, group in groupby(blobs, self._is_near):
            run, done = list(group), 0
            if is_near:
                try:
                    for chunk in self._near.stream(run):
                        yield chunk
                        done += 1
                    continue
                except DamagedError:
                    pass
            yield from islice(self._far.stream(run), done, None)

    def _is_near(self, blob: Blob) -> bool:
        return all(map(self._near.repo.index.route, blob.ids))

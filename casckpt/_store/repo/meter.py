"""Counts the progress of work on a store."""

from collections.abc import Callable

Progress = Callable[[int, int], None]


class Meter:
    """Reports plain bytes done and expected."""

    def __init__(self, report: Progress | None = None) -> None:
        self._report, self.done, self.total = report, 0, 0

    def reset(self) -> None:
        self.done = self.total = 0

    def expect(self, size: int) -> None:
        if self.done >= self.total:
            self.reset()
        self.total += size

    def advance(self, size: int) -> None:
        self.done += size
        if self._report:
            self._report(self.done, max(self.done, self.total))

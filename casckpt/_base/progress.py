"""A bar for a wait that turns out to be long, on a terminal or in a notebook."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from casckpt._base.clock import clock

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2

Progress = Callable[[int, int], None]
"""Is told the bytes that are done, and the bytes that are expected."""


class Meter:
    """Counts the plain bytes that some work has got through, for a bar or for the user's own `report`."""

    def __init__(self, report: Progress | None = None) -> None:
        self._report = report
        self.done = self.total = 0

    def reset(self) -> None:
        """Starts the count over."""
        self.done = self.total = 0

    def expect(self, size: int) -> None:
        """Adds to the total. If all the earlier work is done, the count starts over first."""
        if self.done >= self.total:
            self.reset()
        self.total += size

    def advance(self, size: int) -> None:
        """Counts `size` more bytes as done."""
        self.done += size
        if self._report:
            self._report(self.done, max(self.done, self.total))


@contextmanager
def progress_bar(label: str, meters: Sequence[Meter]) -> Iterator[None]:
    """Shows the meters' sum once the block has taken a while, and leaves nothing behind."""
    if not meters or not _is_watched():
        yield
        return
    ended = threading.Event()
    thread = threading.Thread(target=_draw, args=(label, meters, ended), name="casckpt-bar", daemon=True)
    try:
        with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
            thread.start()
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join(1.0)  # A terminal that was paused with Ctrl-S takes no output.


def _is_watched() -> bool:
    if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
        return True
    with suppress(AttributeError, ValueError):  # Programs replace stderr with their own objects, or close it.
        return sys.stderr.isatty()
    return False


def _draw(label: str, meters: Sequence[Meter], ended: threading.Event) -> None:
    if clock.wait(ended.wait, QUIET_SECONDS):
        return
    from tqdm import tqdm

    with suppress(OSError), tqdm(desc=label, unit="B", unit_scale=True, leave=False) as bar:
        while not ended.is_set():
            done, total = sum(meter.done for meter in meters), sum(meter.total for meter in meters)
            # Before the first byte and after the last, the wait is for a listing, an upload or a commit.
            bar.n, bar.total = done, total if done < total else None
            bar.refresh()
            clock.wait(ended.wait, _REDRAW_SECONDS)

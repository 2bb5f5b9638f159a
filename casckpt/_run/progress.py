"""A bar for a wait that turns out to be long, on a terminal or in a notebook."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta

from casckpt._base.units import format_size
from casckpt._store.repo.repo import Meter

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2

Draw = Callable[[float | None, str], None]
"""Takes the share that is done, or None if that is not known, and the text to go beside the bar."""
Display = Callable[[str], AbstractContextManager[Draw]]


@contextmanager
def progress_bar(label: str, meters: Sequence[Meter]) -> Iterator[None]:
    """It appears only once the block has taken a while, and leaves nothing behind."""
    if not meters or not (display := _display()):
        yield
        return
    ended = threading.Event()
    thread = threading.Thread(target=_show, args=(display, label, meters, ended), name="casckpt-bar", daemon=True)
    try:
        with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
            thread.start()
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join(1.0)  # A terminal that was paused with Ctrl-S takes no output.


def _display() -> Display | None:
    if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
        return _in_notebook
    with suppress(AttributeError, ValueError):  # Programs replace stderr with their own objects, or close it.
        if sys.stderr.isatty():
            return _on_terminal
    return None


def _show(display: Display, label: str, meters: Sequence[Meter], ended: threading.Event) -> None:
    started = time.monotonic()
    if ended.wait(QUIET_SECONDS):
        return
    with suppress(OSError), display(label) as draw:  # The terminal may have been closed.
        while not ended.is_set():
            done, total = sum(meter.done for meter in meters), sum(meter.total for meter in meters)
            elapsed = timedelta(seconds=int(time.monotonic() - started))
            # Before the first byte and after the last, the wait is for a listing, an upload or a commit.
            if done < total:
                draw(done / total, f"{format_size(done)} of {format_size(total)}, {elapsed}")
            else:
                draw(None, str(elapsed))
            ended.wait(_REDRAW_SECONDS)


@contextmanager
def _on_terminal(label: str) -> Iterator[Draw]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    console = Console(stderr=True, markup=False, highlight=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def draw(share: float | None, text: str) -> None:
            line = Table.grid(padding=(0, 1))
            line.add_row(label, ProgressBar(1, share or 0, width=30, pulse=share is None), text)
            live.update(line, refresh=True)

        yield draw


@contextmanager
def _in_notebook(label: str) -> Iterator[Draw]:
    """Plain HTML, since rich's live display needs ipywidgets there."""
    handle = sys.modules["IPython"].display.display({"text/plain": label}, raw=True, display_id=True)

    def draw(share: float | None, text: str) -> None:
        bar = "<progress></progress>" if share is None else f'<progress value="{share:.3f}"></progress>'
        handle.update({"text/plain": f"{label} {text}", "text/html": f"{html.escape(label)} {bar} {text}"}, raw=True)

    try:
        yield draw
    finally:
        handle.update({"text/plain": "", "text/html": ""}, raw=True)

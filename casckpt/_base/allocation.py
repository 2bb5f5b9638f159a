"""Making many small objects without paying for Python's cycle collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MANY = 1024
"""With fewer items, a pause saves nothing."""


@contextmanager
def cycle_collector_paused() -> Iterator[None]:
    """Pauses the cycle collector, for a short stretch of work that makes thousands of objects.

    Those objects would set off full collections, each of which scans all that torch has imported, and that takes
    longer than the work. Only the main thread pauses, as another could undo the program's own `gc.disable()`.
    """
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()

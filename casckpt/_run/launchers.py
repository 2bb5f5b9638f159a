"""What torchrun and Ray Train let a process know of how it is going to be ended."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

from casckpt._base.clock import clock
from casckpt._base.errors import warn_from_thread

_TORCHRUN_GRACE = 30
# The rest of the grace is for the step under way. It also lets the warning come before a kill.
_SHARE_OF_GRACE = 0.8


class RayNotices:
    """Ray Train's notices that a node of this job is to be pre-empted.

    Its public `get_preemption_info` is a barrier of all its workers, and they need not all have this run.
    """

    def __init__(self, context_module: object) -> None:
        self._module = context_module
        self._taken: object = None

    def has_new(self) -> bool:
        """Tells whether there is a notice that no save has answered yet."""
        return self._latest() not in (None, self._taken)

    def take_new(self) -> bool:
        """Does the same, for the save that answers it."""
        earlier, self._taken = self._taken, self._latest()
        return self._taken not in (None, earlier)

    def _latest(self) -> object:
        context = getattr(self._module, "_train_context", None)
        return getattr(getattr(context, "preemption_context", None), "preemption_info", None)


def ray_notices() -> RayNotices | None:
    """Returns the notices for this process, or None if it does not use Ray Train."""
    module = sys.modules.get("ray.train.v2._internal.execution.context")
    return RayNotices(module) if module else None


def torchrun_grace() -> int | None:
    """Returns the seconds between torchrun's SIGTERM and its SIGKILL, or None under another launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    given = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()
    # torchrun does not pass its option on.
    with suppress(psutil.Error):
        if option := re.search(r" --shutdown[-_]timeout[ =](\d+)", " ".join(psutil.Process(os.getppid()).cmdline())):
            given = option[1]
    return int(given) if given.isdecimal() else _TORCHRUN_GRACE


@contextmanager
def timed_against_grace(url: str, grace: int) -> Iterator[None]:
    """Warns if writing a step to that store takes so long that torchrun would kill a last one before its end."""
    has_ended = threading.Event()

    def warn_if_overdue() -> None:
        if not clock.wait(has_ended.wait, _SHARE_OF_GRACE * grace):
            _warn_once(url, grace)

    with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
        threading.Thread(target=warn_if_overdue, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


@cache
def _warn_once(url: str, grace: int) -> None:
    warn_from_thread(
        f"writing a step to {url} takes over {_SHARE_OF_GRACE * grace:.3g} s, and torchrun kills its workers {grace} s "
        "after SIGTERM, so a last save would be lost. Give it longer, as with `torchrun --shutdown-timeout 300` or "
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300"
    )

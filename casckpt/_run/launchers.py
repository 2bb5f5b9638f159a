"""What torchrun and Ray Train let a process know of how it is going to be ended."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

from casckpt._base.errors import warn_from_thread

_TORCHRUN_GRACE = 30
# The rest of the grace is for the step under way. It also lets the warning come before a kill.
_SHARE_OF_GRACE = 0.8


def ray_notice() -> object:
    """Returns Ray Train's latest notice that a node of this job is to be pre-empted, or None.

    Its public `get_preemption_info` is a barrier of all its workers, and they need not all have this run.
    """
    context = getattr(sys.modules.get("ray.train.v2._internal.execution.context"), "_train_context", None)
    return getattr(getattr(context, "preemption_context", None), "preemption_info", None)


def _torchrun_grace() -> int | None:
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
def timed_against_grace(url: str) -> Iterator[None]:
    """Warns if writing a step to that store takes so long that torchrun would kill a last one before its end."""
    if (grace := _torchrun_grace()) is None:
        yield
        return
    timer = threading.Timer(_SHARE_OF_GRACE * grace, _warn_once, (url, grace))
    timer.daemon = True
    with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@cache
def _warn_once(url: str, grace: int) -> None:
    warn_from_thread(
        f"writing a step to {url} takes over {_SHARE_OF_GRACE * grace:.3g} s, and torchrun kills its workers {grace} s "
        "after SIGTERM, so a last save would be lost. Give it longer, as with `torchrun --shutdown-timeout 300` or "
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300"
    )

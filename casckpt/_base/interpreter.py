"""What background work needs from the interpreter: time to finish at exit, and the exit code."""

import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered first, so as to run after ours.
import os
import sys
import threading
from collections.abc import Callable
from typing import TextIO

from casckpt._base.errors import as_casckpt_error

_at_exit: dict[Callable[[], None], int] = {}


def call_at_exit(finish: Callable[[], None]) -> None:
    """Has `finish` called when this process exits, but not in a fork. If it raises, the exit code tells."""
    _at_exit[finish] = os.getpid()


def cancel_at_exit(finish: Callable[[], None]) -> None:
    """Undoes `call_at_exit`."""
    _at_exit.pop(finish, None)


def _finish_all() -> None:
    has_failed = False
    exit_code = 0
    for finish, pid in list(_at_exit.items()):
        try:
            if pid == os.getpid():
                finish()
        except SystemExit as request:
            exit_code = request.code if isinstance(request.code, int) else exit_code
        except BaseException as error:  # Python would print a Ctrl-C from here, and then exit with 0.
            print(f"casckpt: at exit: {as_casckpt_error(error)}", file=sys.stderr)
            has_failed = True
    if has_failed:
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            raise SystemExit(1)
        sys.stderr = _FailsLastFlush(sys.stderr)
    elif exit_code:
        # A signal that was held back would have ended the process with no clean-up at all.
        sys.stdout.flush()
        os._exit(exit_code)


class _FailsLastFlush:
    """Makes Python exit with 120. No exit hook can set the code, and `os._exit` would skip the program's clean-up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checkpoint was not saved or pushed")


# Unlike `atexit`, this runs while the cloud clients' thread pools still take work, and in multiprocessing's children.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]

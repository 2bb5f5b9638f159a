"""Takes a child process down with this one, even when this one gets SIGKILL."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The read ends once no process has the pipe's other end. It imports nothing before that.
_GUARD = """
import sys
sys.stdin.read()
import contextlib, psutil
child = psutil.Process(int(sys.argv[1]))
for process in [child, *child.children(recursive=True)]:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


@contextmanager
def dying_with_this_process(pid: int) -> Iterator[None]:
    """Kills that process and its descendants, unless the block ends without an error."""
    command, quiet = [sys.executable, "-c", _GUARD, str(pid)], subprocess.DEVNULL
    # In a session of its own, the signals for this process's group pass it by.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd=sys.prefix, start_new_session=True
    ) as guard:
        yield
        guard.kill()

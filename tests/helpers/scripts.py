"""Runs scripts in forks of one process that has imported casckpt. Each ends as a program does, with its exit hooks."""

import atexit
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

_DEADLINE = 60


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.helpers.scripts"],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def run_forked(script, *arguments):
    """Runs the script to its end, in this environment. Returns its exit code, stdout and stderr."""
    server = _server()
    with tempfile.TemporaryDirectory() as scratch:
        request = [textwrap.dedent(script), list(map(str, arguments)), dict(os.environ), scratch]
        print(json.dumps(request), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        stdout, stderr = (Path(scratch, name).read_text() for name in ("stdout", "stderr"))
    assert code != -signal.SIGALRM, f"it hung:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(arguments, code, stdout, stderr)


def output_of(script, *arguments, code=0):
    """Returns what the script prints. It has to end with that code, and with nothing on stderr."""
    done = run_forked(script, *arguments)
    assert (done.returncode, done.stderr) == (code, "")
    return done.stdout


def _fork_for_each_request():
    """Returns, in each child, the script that it is to run. In the server it returns None once the tests are over."""
    import tests.helpers.clock
    import tests.helpers.mishaps  # noqa: F401

    gc.freeze()  # Or each fork would scan, and so copy, all that was imported.
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        script, sys.argv[1:], environment, scratch = json.loads(line)
        signal.alarm(_DEADLINE)
        os.environ.clear()
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            os.dup2(os.open(Path(scratch, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        return script
    return None


if __name__ == "__main__" and (_script := _fork_for_each_request()):
    exec(_script)

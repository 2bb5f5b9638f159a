"""Finds the function entries that some work passes, in every thread, and raises an exception at one of them."""

import dis
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import casckpt

_PACKAGE = os.path.dirname(casckpt.__file__) + os.sep
_CALLER = "caller"
# Long enough for the caller to change its state and save again, if nothing makes it wait for the workers.
_WORKERS_DELAY = 0.03


class Site(NamedTuple):
    """A function, the line of casckpt that calls it, and the name of the thread."""

    thread: str
    function: str
    called_from: str


class Point(NamedTuple):
    site: Site
    entry: int
    """Which entry at that site, counted from 1."""
    error: type[BaseException]

    def __str__(self):
        thread, function, called_from = self.site
        return f"{self.error.__name__} in {thread} at entry {self.entry} of {function} from {called_from}"


@cache
def _name(code):
    """None for code that is not casckpt's."""
    if code.co_filename.startswith(_PACKAGE):
        return f"{code.co_filename.removeprefix(_PACKAGE)}:{code.co_firstlineno}:{code.co_name}"


@cache
def _start(code):
    """Where a frame stands when it is entered. A generator that is resumed stands further on."""
    return next((step.offset for step in dis.get_instructions(code) if step.opname == "RESUME"), -1)


def _calling_line(frame):
    while frame := frame.f_back:
        if _name(frame.f_code):
            return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}"


class Injector:
    """Make it before casckpt starts its threads. Without a `point` it only counts."""

    def __init__(self, point=None):
        self.point, self.entries = point, Counter()
        self.struck = False
        self.raised = None
        """What reached the caller."""
        self._caller, self._is_over = None, False
        self._wanted_name = point and point.site.function.rpartition(":")[2]
        self._lock = threading.Lock()
        self._caller_went_on = threading.Event()
        threading.settrace(self._on_call)

    @contextmanager
    def armed(self):
        """The work to interrupt. What it raises after the injection is kept in `raised`."""
        self._caller = threading.current_thread()
        sys.settrace(self._on_call)
        try:
            yield
        except BaseException as error:
            if not self.struck:
                raise
            self.raised = error
        finally:
            sys.settrace(None)
            threading.settrace(None)
            self._is_over = True
        if self._struck_caller and self.point.error is KeyboardInterrupt:
            assert isinstance(self.raised, KeyboardInterrupt), f"Ctrl-C came out as {self.raised!r}"

    def release_workers(self):
        self._caller_went_on.set()

    @property
    def _struck_caller(self):
        return self.struck and self.point.site.thread == _CALLER

    def _on_call(self, frame, event, argument):
        if self.struck or self._is_over:
            sys.settrace(None)
            # Work that was queued before the exception is held back, so that it meets the changed state.
            if self._struck_caller:
                self._caller_went_on.wait(_WORKERS_DELAY)
        elif self._wanted_name and frame.f_code.co_name != self._wanted_name:
            return  # Nearly every call ends here, so this comes before anything that costs more.
        elif self._caller and (site := self._site(frame)):
            with self._lock:
                self.entries[site] += 1
                if self.point and not self.struck and (site, self.entries[site]) == self.point[:2]:
                    self.struck = True
                    raise self.point.error("injected")

    def _site(self, frame):
        function = _name(frame.f_code)
        if not function or (self.point and function != self.point.site.function):
            return None
        if frame.f_lasti > _start(frame.f_code):
            return None
        thread, line = threading.current_thread(), _calling_line(frame)
        if thread is self._caller:
            return Site(_CALLER, function, line or "the script")
        # At the entry of a thread's own target, no code of casckpt has run that could catch anything.
        return Site(thread.name, function, line) if line else None

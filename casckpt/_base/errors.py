"""Every error and warning that casckpt raises on purpose."""

import sys
import warnings

from casckpt._base.text import escape_unprintable
from casckpt._base.tokens import redact


class CasckptError(Exception):
    """The base of every error that casckpt raises on purpose. Its message has no tokens or escape codes."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(escape_unprintable, redact(message).split("\n"))))


class UsageError(CasckptError, ValueError):
    """An argument, or the state given, cannot be used."""


class NotFoundError(CasckptError):
    """The store, run, step, path or object does not exist."""


class DamagedError(CasckptError):
    """Stored bytes are missing, malformed or fail their hash."""


class UnreachableError(CasckptError):
    """A store did not answer, or refused."""


class TransientError(UnreachableError):
    """A failure that trying again may cure: a timeout, a reset, 429 or 5xx."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnreadableError(TransientError):
    """A disk could not read part of a file. If that lasts, it is damage."""


class AccessError(UnreachableError):
    """A refusal that needs the user: no credentials, a read-only token, a missing bucket."""


class NoSpaceError(CasckptError):
    """The disk or the quota is full."""


class ConflictError(CasckptError):
    """Another process got in between; the whole operation can be done again."""


def as_casckpt_error(error: BaseException) -> CasckptError:
    """Returns an error that a thread can keep for the caller: without a traceback, which keeps buffers alive."""
    if isinstance(error, CasckptError):
        return error.with_traceback(None)
    return CasckptError(f"{type(error).__name__}: {error}")


class CasckptWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str) -> None:
    """Issues a `CasckptWarning`, with tokens masked and escape codes spelled out."""
    warnings.warn(escape_unprintable(redact(message)), CasckptWarning, stacklevel=2)


def warn_from_thread(message: str) -> None:
    """Warns like `warn`, but prints where warnings are errors, since raising one would end the thread."""
    try:
        warn(message)
    except CasckptWarning as warning:
        print(f"casckpt: {warning}", file=sys.stderr)

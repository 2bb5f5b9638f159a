"""Errors and warnings as single lines, and the exit code for each kind."""

import os
import signal
import sys
import warnings
from typing import Any

import click

from casckpt._base import errors
from casckpt._base.text import escape_unprintable
from casckpt._base.tokens import redact
from casckpt._cli.output import note

DAMAGED = 5
_INTERRUPTED = 130
_EXIT_CODES = {
    errors.UsageError: 2,
    errors.NotFoundError: 3,
    errors.UnreachableError: 4,
    errors.DamagedError: DAMAGED,
    errors.NoSpaceError: 6,
}


class CommandGroup(click.Group):
    """Runs a command, and turns its errors and warnings into single lines on stderr and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        # A scheduler's SIGTERM then removes half-written files, as Ctrl-C does.
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        if sys.stdout is None:  # The caller has closed it.
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", errors.CasckptWarning)
                warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
                return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(escape_unprintable(redact(error.format_message())), error.ctx) from None
        except errors.CasckptError as error:
            note(f"Error: {error}")
            ctx.exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1))
        except KeyboardInterrupt:
            note("Interrupted.")
            ctx.exit(_INTERRUPTED)
        finally:
            signal.signal(signal.SIGTERM, handler)

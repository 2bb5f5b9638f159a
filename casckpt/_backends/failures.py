"""Puts what went wrong at a service into casckpt's errors: one line with the URL, the cause and the way out."""

import re
from collections.abc import Mapping

from casckpt._base.errors import AccessError, CasckptError, NoSpaceError, TransientError
from casckpt._base.tokens import redact

_QUOTA = re.compile(r"(?i)storage.?(limit|quota|full)|quota.?exceeded|(exceed|bucket).*quota|cap exceeded")


def one_line(text: object) -> str:
    """Returns text from a server or a client library, made short and safe for a terminal."""
    printable = "".join(char if char.isprintable() else " " for char in redact(str(text))[:1000])
    return " ".join(printable.split())[:200].rstrip(".")


def mentions_quota(detail: str) -> bool:
    """Returns whether a service's words mean that it is full. Few have a status for that."""
    return _QUOTA.search(detail) is not None


def out_of_space(url: str, detail: str) -> NoSpaceError:
    """Returns the error for a full disk or quota."""
    return NoSpaceError(f"{url} is out of space ({detail}); keep fewer steps there, or raise its quota")


def no_answer(url: str, error: BaseException) -> TransientError:
    """Returns the error for a connection that failed or timed out."""
    while cause := error.__cause__ or error.__context__:
        error = cause  # The clients wrap the one telling line in several layers.
    detail = one_line(error) or type(error).__name__
    return TransientError(f"{url} did not answer ({detail}); check the network and the endpoint")


def for_status(url: str, status: int, detail: str, headers: Mapping[str, str], advice: str) -> CasckptError:
    """Returns the error for an HTTP status. `advice` says what to do about a refusal that will not pass."""
    detail = one_line(f"{status} {detail}")
    if status == 507 or (status != 429 and mentions_quota(detail)):
        return out_of_space(url, detail)
    if status in (408, 429) or (status >= 500 and status != 501):
        wait = re.fullmatch(r"(\d{1,9})", headers.get("retry-after", ""))
        if not wait and status == 429:  # The Hub gives the wait in a header of its own.
            wait = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
        return TransientError(f"{url} is busy or down ({detail}); try again later", float(wait[1]) if wait else None)
    return AccessError(f"{url} refused the request ({detail}); {advice}")

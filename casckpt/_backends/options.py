"""How `storage_options` get to each backend for a place, and nowhere else: they travel inside its URL.

That URL is a `str` whose text has only a mark of them, so that whatever prints, stores or sends it leaves them behind.
The mark tells apart places that have one name at two services. Text with a mark is refused without the options,
since the environment's settings could lead to another service, or write without encryption.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from casckpt._base import tokens
from casckpt._base.errors import CasckptError, UsageError

Options = Mapping[str, Any]

_NAMES_THE_PLACE = re.compile(r"(?i)(endpoint(_url)?|host|port|account_?name|profile(_name)?|base_url)$")
_NAMES_A_SECRET = re.compile(r"(?i)(key|secret|token|password|passphrase|signature|credential)$")
_HIDDEN = "<option>"


class UrlWithOptions(str):
    """A URL that ends in `options=MARK`, and carries the options themselves as an attribute."""

    options: Options

    def __new__(cls, url: str, options: Options) -> "UrlWithOptions":
        texts = sorted(_texts(options))
        place = [(name, text) for name, text in texts if _NAMES_THE_PLACE.search(name)]
        mark = hashlib.sha256(ascii(place).encode()).hexdigest()[:8]
        self = super().__new__(cls, f"{url}{'&' if '?' in url else '?'}options={mark}")
        self.options = dict(options)
        tokens.add_secrets(text for name, text in texts if _NAMES_A_SECRET.search(name))
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Makes a copy or a pickle, as of an event in a log record, only the text."""
        return str, (str(self),)


def options_of(url: object) -> Options:
    """Returns the `storage_options` that a URL carries, if any."""
    return url.options if isinstance(url, UrlWithOptions) else {}


def pickled(kind: Callable[..., object], url: object, **settings: object) -> tuple[Callable[[], object], tuple[()]]:
    """Returns a value for `__reduce__` that calls `kind(url, **settings)` with the options that its user gave."""
    return partial(kind, url, **settings, storage_options=options_of(url)), ()


def known_options(url: str, spellings: Mapping[str, str], takes: str) -> dict[str, Any]:
    """Returns a URL's options from any depth, and refuses unknown ones, saying what the backend `takes`.

    `spellings` leads from each name, in lower case and without underscores, to the backend's own name for it.
    """
    known = {}
    for name, value in _leaves(options_of(url), keeping=spellings):
        if (letters := _letters(name)) not in spellings:
            raise UsageError(f"{url} has no storage option {name!r:.50}; it takes {takes}")
        known[spellings[letters]] = value
    return known


@contextmanager
def hiding_options(url: str) -> Iterator[None]:
    """Takes the options' values out of an error, and drops its cause. Clients quote their settings in both."""
    try:
        yield
    except CasckptError as error:
        if not (options := options_of(url)):
            raise
        values = {text for _, text in _texts(options) if not text.isdecimal() or len(text) > 3}
        values |= {urlsplit(text).hostname or text for text in values if re.match(r"https?://\w", text)}
        either = "|".join(map(re.escape, sorted(values, key=len, reverse=True))) or "(?!)"
        hidden = (re.sub(rf"(?<!\w)(?:{either})(?!\w)", _HIDDEN, part) for part in str(error).split(url))
        error.args = (url.join(hidden),)
        raise error from None


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def _leaves(options: Options, keeping: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Yields each option that is set, from nested dicts too. A dict that `keeping` names is one value."""
    for name, value in options.items():
        if isinstance(value, Mapping) and _letters(str(name)) not in keeping:
            yield from _leaves(value, keeping)
        elif value is not None:
            yield str(name), value


def _texts(options: Options) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each plain value, and of each setting in a connection string."""
    for name, value in _leaves(options, {}):
        if name == "connection_string":
            yield from re.findall(r"([^;=]+)=([^;]+)", str(value))
        if isinstance(value, str | int) and not isinstance(value, bool) and value != "":
            yield name, str(value)

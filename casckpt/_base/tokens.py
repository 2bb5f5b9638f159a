"""Recognises access tokens, so that none reaches a log or a store."""

import os
import re

# Not the end of a word, as in "rlhf_", and not before a git hash. One letter in front is no word: it may be a length
# byte in a pickle, or the n of an escaped newline.
_HUB_TOKEN = r"hf_(?<![a-z]{2}hf_)(?![0-9a-f]{40})[A-Za-z0-9]{34,}"
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# A shorter value, such as a local server's password, would match ordinary text.
_SHORTEST_SECRET = 16
_SIGNED_QUERY = re.compile(r"(?i)\b((?:x-amz-|x-goog-)?(?:signature|credential|security-token)=)[^&\s'\"]+")


def _patterns() -> list[str]:
    values = (os.environ.get(name, "").strip() for name in _SECRET_VARIABLES)
    return [_HUB_TOKEN, *(re.escape(value) for value in values if len(value) >= _SHORTEST_SECRET)]


def holds_token(data: bytes | memoryview) -> bool:
    """Whether `data` has a Hub token, or the value of a secret in this process's environment."""
    # One by one: a search for alternatives is ten times slower.
    return any(re.search(os.fsencode(pattern), data) for pattern in _patterns())


def redact(text: str) -> str:
    return _SIGNED_QUERY.sub(r"\1<token>", re.sub("|".join(_patterns()), "<token>", text))

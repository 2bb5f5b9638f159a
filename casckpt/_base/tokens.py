"""Recognises access tokens, so that none reaches a log or a store."""

import fnmatch
import os
import re
from collections.abc import Iterable

# Not the end of a word, as in "rlhf_", and not before a git hash. One letter in front is no word: it may be a length
# byte in a pickle, or the n of an escaped newline. The symbols of the library hf_xet are no tokens either.
_HUB_TOKEN = r"hf_(?<![a-z]{2}hf_)(?![0-9a-f]{40}|xet[0-9])[A-Za-z0-9]{34,}"
_SECRET_VARIABLES = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *(f"AZURE_STORAGE_{name}" for name in ("CONNECTION_STRING", "ACCOUNT_KEY", "SAS_TOKEN", "CLIENT_SECRET")),
)
# A shorter value, such as a local server's password, would match ordinary text.
_SHORTEST_SECRET = 16
_SIGNED_QUERY = re.compile(
    r"(?i)\b((?:x-amz-|x-goog-)?(?:signature|credential|security-token)=|(?<=[?&])sig=)[^&\s'\"]+"
)
MASK = "<token>"
_SECRET_NAME = re.compile(r"(?i)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS)_?KEY)(?![A-Z])")
# A plain KEY is as often the name of a column or of an object in a bucket, so its value has to look random too.
_KEY_NAME = re.compile(r"(?i)KEY(?![A-Z])")
_RANDOM = re.compile(r"[A-Za-z0-9]{12,}")
_NAMES_A_PLACE = re.compile(r"(?i)_(FILE|PATH|DIR|NAME|URL|URI|ENDPOINT)$")
# A wrong guess about a file costs that file, so these rule out more.
_NAMES_AN_ID = re.compile(r"(?i)(GPG|PGP|PUB|PUBLIC|CACHE|RUN|JOB|STEP|EXPERIMENT|DATASET)_?KEY(S|_ID)?$")
_NAMES_A_PASSWORD = re.compile(r"(?i)(SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS)_?KEY)$")
_PATH = re.compile(r"^(~|\.\.?|(s3|gs|hf):/|/[a-z0-9_.-]+)/|/[\w-]+\.[a-z]+$")
_HASH_OR_UUID = re.compile(r"[A-Za-z0-9]{32}|[0-9a-f]{16}|[0-9a-f-]{36}")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{3,}|[0-9]+")
_GLOB_SIGNS = re.compile(r"[*?\[]")

_given_secrets: list[str] = []


def add_secrets(values: Iterable[str]) -> None:
    """Treats these values like the secrets in the environment from now on, unless they are paths of files."""
    _given_secrets.extend({value for value in values if not os.path.exists(value)}.difference(_given_secrets))


def _patterns() -> list[str]:
    values = [*(os.environ.get(name, "").strip() for name in _SECRET_VARIABLES), *_given_secrets]
    return [_HUB_TOKEN, *(re.escape(value) for value in values if len(value) >= _SHORTEST_SECRET)]


def holds_token(data: bytes | memoryview) -> bool:
    """Returns whether `data` has a Hub token, or the value of a secret in this process's environment."""
    # One by one: a search for alternatives is ten times slower.
    return any(re.search(os.fsencode(pattern), data) for pattern in _patterns())


def redact(text: str) -> str:
    """Returns the text with tokens, known secrets and the signatures of URLs masked."""
    return _SIGNED_QUERY.sub(rf"\1{MASK}", re.sub("|".join(_patterns()), MASK, text))


def _is_secret(name: str, value: str) -> bool:
    is_named_so = _SECRET_NAME.search(name) or (_KEY_NAME.search(name) and _RANDOM.search(value))
    if not is_named_so or _NAMES_A_PLACE.search(name) or len(value) < _SHORTEST_SECRET:
        return False
    is_special_token = value.startswith("<") and value.endswith(">")  # A tokenizer's, such as EOS_TOKEN.
    return not is_special_token and not os.path.exists(os.path.expanduser(value))


def masked_by_name(name: str, value: object) -> object:
    """Returns the value, or the mask if it is long text and named like a key, token, secret or password."""
    return MASK if isinstance(value, str) and _is_secret(name, value) else value


def likely_secrets() -> re.Pattern[str]:
    """Returns a pattern for tokens, and for long values of variables named like a key, token, secret or password.

    That is a guess, so it is only for text that is recorded, and never for what has to come back as it was.
    """
    values = [value.strip() for name, value in os.environ.items() if _is_secret(name, value.strip())]
    longest_first = sorted(values, key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), *_patterns()]))


def secret_variables() -> dict[str, str]:
    """Returns the variables that no stored file may repeat. Paths, names, ids and public keys are not among them."""
    variables = ((name, value.strip()) for name, value in os.environ.items())
    return {
        name: value
        for name, value in variables
        if _is_secret(name, value) and not _NAMES_AN_ID.search(name) and not _PATH.search(value)
        if _NAMES_A_PASSWORD.search(name) or _looks_generated(value)
    }


def _looks_generated(value: str) -> bool:
    """Returns whether it is made of more than words and numbers, unlike `shakespeare20250131` and `llama-8B-sft`."""
    if _HASH_OR_UUID.search(value) or any(len(_stray_letters(part)) >= 4 for part in _RANDOM.findall(value)):
        return True
    strays = _stray_letters(value)  # Dashes may cut a short token into harmless parts.
    return 3 * len(strays) >= len(value) and not strays.islower() and not strays.isupper()


def _stray_letters(text: str) -> str:
    return "".join(filter(str.isalpha, _WORD_OR_NUMBER.sub("", text)))


def differ_only_in_secrets(one: object, other: object) -> bool:
    """Returns whether one is the other with secrets masked. Elsewhere a secret may be unmasked, or missing."""
    return _fits(one, other) or _fits(other, one)


def _fits(masked: object, other: object) -> bool:
    if not isinstance(masked, str) or MASK not in masked:
        return False
    if masked == MASK:
        return True
    if not isinstance(other, str):
        return False
    return fnmatch.fnmatchcase(other, "*".join(_GLOB_SIGNS.sub(r"[\g<0>]", part) for part in masked.split(MASK)))

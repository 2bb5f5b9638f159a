"""From what the user typed to a backend."""

import os
import re
from urllib.parse import unquote

from casckpt._backends.base import Backend
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import UsageError

_FORMS = "use a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or hf://[datasets/|buckets/]OWNER/NAME"
_LONGEST_URL = 900  # S3 and GCS allow 1,024 bytes in a key, of which an object's own name takes some.
# `Path("s3://b")` turns into `s3:/b`, which must not quietly become a folder named `s3:`.
_URL = re.compile(r"(?is)\s*(?:([a-z][a-z0-9+.-]+)://|(s3|gs|gcs|hf|https?|file):)(.*)")
# What scp, rsync and rclone take for another machine: a colon before any slash. Not so a drive, or a time of day.
_ELSEWHERE = re.compile(r"(?![A-Za-z]:[/\\]|[^/\\:@]*(?<![\d.])(\d{8}T?)?\d\d:\d\d(?!\d))[^/\\]*:")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_KINDS = {"models": "model", "datasets": "dataset", "buckets": "bucket"}


def is_url(location: str | os.PathLike[str]) -> bool:
    """Whether `location` is meant as a URL, valid or not, `file://` included."""
    return _URL.fullmatch(os.fspath(location)) is not None


def open_backend(location: str | os.PathLike[str]) -> Backend:
    """The backend for a folder or URL. Does no I/O."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise UsageError(f"a {type(text).__name__} is not a location; {_FORMS}")
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a location; {_FORMS}")
    match = _URL.fullmatch(text)
    if not match:
        return _plain_folder(text)
    scheme, rest = (match[1] or match[2]).lower(), match[3].strip()
    if not match[1]:
        if scheme == "file" and rest.startswith("/"):
            return _folder(rest)
        raise UsageError(f"a URL starts with {scheme}:// (two slashes), and is a str, as a Path drops one")
    if scheme == "file":
        return _folder(rest)
    # Neither message repeats the URL, which would show the secret. A secret key may hold slashes.
    if re.match(r"[^/]*:.*@" if scheme == "hf" else r"[^/]*(:.*)?@", rest[:_LONGEST_URL]):
        raise UsageError(f"the {scheme}:// URL holds credentials; remove them and set them in the environment")
    if "?" in rest:
        raise UsageError(f"the {scheme}:// URL has a '?'; remove it, and set options in the environment")
    if not rest.isprintable() or len(rest.encode()) > _LONGEST_URL:
        raise UsageError(f"the {scheme}:// URL has control characters or more than {_LONGEST_URL} bytes")
    segments = [segment for segment in rest.split("/") if segment]
    url = f"{scheme}://{'/'.join(segments)}"
    if {".", ".."} & set(segments):
        raise UsageError(f"{url} has a '.' or '..' part; write the path out")
    if scheme in ("s3", "gs"):
        return _bucket(scheme, url, segments)
    if scheme == "hf":
        return _hub(url, segments)
    raise UsageError(f"cannot open {url}; {_advice(scheme, segments)}")


def _advice(scheme: str, segments: list[str]) -> str:
    host = segments[0].lower().removeprefix("www.") if segments else ""
    if scheme in ("http", "https") and host in ("huggingface.co", "hf.co") and len(segments) > 2:
        return f"write it as hf://{'/'.join(segments[1 : 4 if segments[1] in _HUB_KINDS else 3])}"
    if meant := {"gcs": "gs", "s3a": "s3"}.get(scheme):
        return f"write it as {meant}://{'/'.join(segments)}"
    return _FORMS


def _plain_folder(text: str) -> Backend:
    if _ELSEWHERE.match(text) and not os.path.splitdrive(text)[0]:
        # What comes before an `@` may hold a password.
        shown = re.sub(r":[^@]*@", ":...@", text)
        raise UsageError(
            f"{shown!r} looks like a place for ssh or rclone, which casckpt cannot reach; mount it, or use an "
            f"s3://, gs:// or hf:// URL. For a folder of that name here, write {'./' + shown!r} or its absolute path"
        )
    return FolderBackend(text)


def _folder(rest: str) -> Backend:
    host, slash, path = rest.partition("/")
    if host.lower() not in ("", "localhost") or not slash:
        raise UsageError("a file:// URL takes an absolute path, as in file:///data/ckpt; or give a plain path")
    path = unquote(path)
    return FolderBackend(path if os.path.splitdrive(path)[0] else slash + path)  # On Windows: file:///C:/ckpt


def _bucket(scheme: str, url: str, segments: list[str]) -> Backend:
    if not segments or not _BUCKET.fullmatch(segments[0]):
        hint = ", with any other server in AWS_ENDPOINT_URL" if scheme == "s3" else ""
        raise UsageError(f"{url} names no valid bucket; write {scheme}://BUCKET/PREFIX{hint}")
    bucket, root = segments[0], _root(segments[1:])
    if scheme == "s3":
        from casckpt._backends.s3 import S3Backend

        return S3Backend(url, bucket, root)
    try:
        from casckpt._backends.gcs import GcsBackend
    except ImportError as error:
        raise UsageError(f"{url} needs the gcs extra; run pip install google-cloud-storage") from error
    return GcsBackend(url, bucket, root)


def _hub(url: str, segments: list[str]) -> Backend:
    first = segments[0].lower() if segments else ""
    kind = _HUB_KINDS.get(first, "model")
    if first in _HUB_KINDS:
        segments = segments[1:]
    elif f"{first}s" in _HUB_KINDS:
        raise UsageError(f"{url} is ambiguous; write hf://{first}s/OWNER/NAME, or hf://models/{first}/NAME")
    owner, name, *path = [*segments, "", ""][: max(2, len(segments))]
    name, at, branch = name.partition("@")
    if first == "spaces" or not (_HUB_NAME.fullmatch(owner) and _HUB_NAME.fullmatch(name)):
        raise UsageError(f"{url} names no repo; write hf://[datasets/|buckets/]OWNER/NAME[@BRANCH][/PATH]")
    if at and (kind == "bucket" or branch in ("", "refs") or re.fullmatch("[0-9a-f]{40}", branch)):
        raise UsageError(f"in {url}, '@' must be followed by a branch of a repo (write its slashes as %2F)")
    clean = "/".join(
        [*([] if kind == "model" else [f"{kind}s"]), owner, name if branch == "main" else name + at + branch]
    )
    if kind == "model" and owner.lower().removesuffix("s") in (*_HUB_KINDS.values(), "space"):
        clean = f"models/{clean}"
    url = "/".join([f"hf://{clean}", *path])
    if kind == "bucket":
        from casckpt._backends.hub.bucket import HubBucketBackend

        return HubBucketBackend(url, f"{owner}/{name}", _root(path))
    from casckpt._backends.hub.repo import HubRepoBackend

    return HubRepoBackend(url, kind, f"{owner}/{name}", unquote(branch) or "main", _root(path))


def _root(segments: list[str]) -> str:
    return "".join(f"{segment}/" for segment in segments)

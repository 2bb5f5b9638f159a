"""Turns what the user typed into a backend, or refuses it and says what to write."""

import os
import re
from collections.abc import Callable, Mapping
from urllib.parse import unquote

from casckpt._backends.base import Backend
from casckpt._backends.filesystems.drivers import SSH_SCHEMES, open_file_system
from casckpt._backends.folder import FolderBackend
from casckpt._backends.options import Options, UrlWithOptions, options_of
from casckpt._base.errors import UsageError

_FORMS = (
    "use a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, hf://[datasets/|buckets/]OWNER/NAME, "
    "or a URL of fsspec's, such as az://CONTAINER/PREFIX or sftp://USER@HOST/PATH"
)
_NOT_FOR_FSSPEC = ("http", "https", "gcs", "s3a")
# Before an `@`, fsspec's URLs may have a user or a container. After a colon there comes a port, or else a password.
_PASSWORD = r"[^/@\[]*:(?!\d+(/|$))[^@]*@"
_CREDENTIALS = dict.fromkeys(("s3", "gs", *_NOT_FOR_FSSPEC), r"[^/]*(:.*)?@") | {"hf": r"[^/]*:.*@"}
_QUERY = re.compile(r"(\?profile=(?P<profile>[^&?]+))?([?&]options=(?P<options>[0-9a-f]{8}))?")
_LONGEST_URL = 900  # S3 and GCS allow 1,024 bytes in a key, of which an object's own name takes some.
# `Path("s3://b")` turns into `s3:/b`, which must not quietly become a folder named `s3:`.
_URL = re.compile(
    r"(?is)\s*(?:([a-z][a-z0-9+.-]+)://|(s3|gs|gcs|hf|https?|file|(?:az|abfss?|sftp|ssh|memory)(?=:/)):)(.*)"
)
# What scp, rsync and rclone take for another machine: a colon before any slash. Not so a drive, or a time of day.
_ELSEWHERE = re.compile(r"(?![A-Za-z]:[/\\]|[^/\\:@]*(?<![\d.])(\d{8}T?)?\d\d:\d\d(?!\d))[^/\\]*:")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_KINDS = {"models": "model", "datasets": "dataset", "buckets": "bucket"}


def is_url(location: str | os.PathLike[str]) -> bool:
    """Returns whether `location` is meant as a URL, valid or not, `file://` included."""
    return _URL.fullmatch(os.fspath(location)) is not None


def split_query(url: str) -> tuple[str, str]:
    """Cuts a backend's URL where a path could be added: before its `?`, if it has one."""
    address, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return address, mark + query


def open_backend(location: str | os.PathLike[str], options: Options | None = None) -> Backend:
    """Returns the backend for a folder or URL, with the `storage_options` given or carried by it. Does no I/O."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise UsageError(f"a {type(text).__name__} is not a location; {_FORMS}")
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a location; {_FORMS}")
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise UsageError("storage_options is a dict of settings by name, such as {'profile': 'lab'}")
    match = _URL.fullmatch(text)
    scheme, rest = ((match[1] or match[2]).lower(), match[3].strip()) if match else ("", text)
    if match and not match[1] and not (scheme == "file" and rest.startswith("/")):
        raise UsageError(f"a URL starts with {scheme}:// (two slashes), and is a str, as a Path drops one")
    if scheme not in ("", "file"):
        return _open_remote(scheme, rest, options or options_of(text))
    if options:
        raise UsageError(
            "a folder takes no storage_options; give them with the URL that they are for, as in "
            "Remote(url, storage_options=...) or Store(url, storage_options=...).pull(folder)"
        )
    return _open_file_url(rest) if scheme else _open_path(text)


def _open_remote(scheme: str, rest: str, options: Options) -> Backend:
    # None of these messages repeats the URL, which would show the secret. A secret key may hold slashes.
    if re.match(_CREDENTIALS.get(scheme, _PASSWORD), rest[:_LONGEST_URL]):
        raise UsageError(f"the {scheme}:// URL holds credentials; move them to storage_options or the environment")
    if not rest.isprintable() or len(rest.encode()) > _LONGEST_URL:
        raise UsageError(f"the {scheme}:// URL has control characters or more than {_LONGEST_URL} bytes")
    path, mark, query = rest.partition("?")
    if not (fields := _QUERY.fullmatch(mark + query)) or (fields["profile"] and scheme != "s3"):
        raise UsageError(f"the {scheme}:// URL has a '?', which only s3://...?profile=NAME may; use storage_options")
    segments = [segment for segment in path.split("/") if segment]
    address = f"{scheme}://{'/'.join(segments)}"
    if {".", ".."} & set(segments):
        raise UsageError(f"{address} has a '.' or '..' part; write the path out")
    if fields["options"] and not options:
        raise UsageError(
            f"{address} was given storage_options, which are never stored, so only Python can reach it: give "
            "Remote(url, storage_options=...).url to Store(...), or to the local store's push(...)"
        )

    def with_query(address: str) -> str:
        url = f"{address}?profile={fields['profile']}" if fields["profile"] else address
        return UrlWithOptions(url, options) if options else url

    if scheme in ("s3", "gs"):
        return _open_bucket(scheme, with_query(address), segments, fields["profile"] and unquote(fields["profile"]))
    if scheme == "hf":
        return _open_hub(address, segments, with_query)
    if scheme in SSH_SCHEMES and len(segments) == 1 and not path.startswith("/"):
        address += "/~"  # As for scp, a host alone stands for the home folder.
    if scheme not in _NOT_FOR_FSSPEC:
        address = address.replace("://", ":///", 1) if path.startswith("/") else address  # It names no host.
        if backend := open_file_system(with_query(address), address, scheme):
            return backend
    raise UsageError(f"cannot open {address}; {_advice(scheme, segments)}")


def _advice(scheme: str, segments: list[str]) -> str:
    """Returns what to write in place of a URL that no backend takes."""
    host = segments[0].lower().removeprefix("www.") if segments else ""
    if scheme in ("http", "https") and host in ("huggingface.co", "hf.co") and len(segments) > 2:
        return f"write it as hf://{'/'.join(segments[1 : 4 if segments[1] in _HUB_KINDS else 3])}"
    if meant := {"gcs": "gs", "s3a": "s3", "azure": "az", "scp": "sftp"}.get(scheme):
        return f"write it as {meant}://{'/'.join(segments)}"
    return _FORMS


def _open_path(text: str) -> Backend:
    if re.match(r"\s*\w+::.*://", text):
        raise UsageError("a chain of URLs is not taken, as a cache in it could hide changes; give the last URL alone")
    if _ELSEWHERE.match(text) and not os.path.splitdrive(text)[0]:
        # What comes before an `@` may hold a password.
        shown = re.sub(r":[^@]*@", ":...@", text)
        raise UsageError(
            f"{shown!r} looks like a place for ssh or rclone; mount it, or use a URL such as sftp://USER@HOST/PATH or "
            f"s3://BUCKET/PREFIX. For a folder of that name here, write {'./' + shown!r} or its absolute path"
        )
    return FolderBackend(text)


def _open_file_url(rest: str) -> Backend:
    host, slash, path = rest.partition("/")
    if host.lower() not in ("", "localhost") or not slash:
        raise UsageError("a file:// URL takes an absolute path, as in file:///data/ckpt; or give a plain path")
    path = unquote(path)
    return FolderBackend(path if os.path.splitdrive(path)[0] else slash + path)  # On Windows: file:///C:/ckpt


def _open_bucket(scheme: str, url: str, segments: list[str], profile: str | None) -> Backend:
    if not segments or not _BUCKET.fullmatch(segments[0]):
        hint = ", with any other server in AWS_ENDPOINT_URL" if scheme == "s3" else ""
        raise UsageError(f"{url} names no valid bucket; write {scheme}://BUCKET/PREFIX{hint}")
    bucket, root = segments[0], _root(segments[1:])
    if scheme == "s3":
        from casckpt._backends.s3 import S3Backend

        return S3Backend(url, bucket, root, profile)
    try:
        from casckpt._backends.gcs import GcsBackend
    except ImportError as error:
        raise UsageError(f"{url} needs the gcs extra; run pip install google-cloud-storage") from error
    return GcsBackend(url, bucket, root)


def _open_hub(address: str, segments: list[str], with_query: Callable[[str], str]) -> Backend:
    first = segments[0].lower() if segments else ""
    kind = _HUB_KINDS.get(first, "model")
    if first in _HUB_KINDS:
        segments = segments[1:]
    elif f"{first}s" in _HUB_KINDS:
        raise UsageError(f"{address} is ambiguous; write hf://{first}s/OWNER/NAME, or hf://models/{first}/NAME")
    owner, name, *path = segments if len(segments) >= 2 else ["", ""]
    name, at, branch = name.partition("@")
    if first == "spaces" or not (_HUB_NAME.fullmatch(owner) and _HUB_NAME.fullmatch(name)):
        raise UsageError(f"{address} names no repo; write hf://[datasets/|buckets/]OWNER/NAME[@BRANCH][/PATH]")
    if at and (kind == "bucket" or branch in ("", "refs") or re.fullmatch("[0-9a-f]{40}", branch)):
        raise UsageError(f"in {address}, '@' must be followed by a branch of a repo (write its slashes as %2F)")
    # The clean form leaves out `@main`, and `models/` unless the owner's name could be taken for a kind.
    clean = [owner, name if branch == "main" else name + at + branch, *path]
    if kind != "model" or owner.lower().removesuffix("s") in (*_HUB_KINDS.values(), "space"):
        clean.insert(0, f"{kind}s")
    url = with_query(f"hf://{'/'.join(clean)}")
    if kind == "bucket":
        from casckpt._backends.hub.bucket import HubBucketBackend

        return HubBucketBackend(url, f"{owner}/{name}", _root(path))
    from casckpt._backends.hub.repo import HubRepoBackend

    return HubRepoBackend(url, _root(path), kind, f"{owner}/{name}", unquote(branch) or "main")


def _root(segments: list[str]) -> str:
    return "".join(f"{segment}/" for segment in segments)

"""Recognises the files that people keep their secrets in."""

import os
import re
from typing import IO

_NAMES = re.compile(
    r"""(?x)/(
        \.env(rc|\.(?!(example|sample|template|dist)$)[^/]+)?
        | \.git/(modules/.+/)?config | \.git-credentials | [._]netrc | \.pypirc | \.pgpass
        | \.aws/credentials | application_default_credentials\.json | kaggle\.json | rclone\.conf
        | huggingface/(token|stored_tokens)
        | id_(rsa|dsa|ecdsa|ed25519) | [^/]+\.(p12|pfx|ppk)
    )$"""
)
# In a service account's JSON file the line ends are escaped. Code that only names the header has no key after it.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[A-Za-z0-9+/]")
_LARGEST_KEY_FILE = 64 << 10


def holds_credentials(path: str, file: IO[bytes], size: int) -> bool:
    """Returns whether a file or its link's target is named like one with secrets, or has a private key."""
    if any(_NAMES.search(name.replace(os.sep, "/")) for name in (os.path.abspath(path), os.path.realpath(path))):
        return True
    return size <= _LARGEST_KEY_FILE and _PRIVATE_KEY.search(file.read(size)) is not None

"""Holds an SSH server to the key that `known_hosts` has for it. Left to themselves, both drivers take any key."""

import base64
import hmac
import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_AUTHORITY, _REVOKED = "@cert-authority", "@revoked"


class _Entry(NamedTuple):
    marker: str
    kind: str
    key: str


def checking_settings(driver: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that make an SSH driver check, for one connection. Other drivers get none."""
    if driver.__module__.startswith("sshfs."):
        return {} if "known_hosts" in settings else _for_asyncssh()
    if driver.__module__ == "fsspec.implementations.sftp":
        return _for_paramiko(settings["host"], settings.get("port"))
    return {}


def _for_asyncssh() -> dict[str, Any]:
    import asyncssh

    entries: list[_Entry] = []

    def look_up(host: str, address: str, port: int | None) -> Any:
        """Is given the host and port that `~/.ssh/config` leads to."""
        entries[:] = _entries_for(host, port)
        lines = "\n".join(f"{marker} * {kind} {key}" for marker, kind, key in entries)
        return asyncssh.import_known_hosts(lines).match(host, address, None)

    class Client(asyncssh.SSHClient):
        def validate_host_public_key(self, *_: Any) -> bool:
            """Is asked only about a key that is not among the entries."""
            return not _name_a_host(entries)

        validate_host_ca_key = validate_host_public_key

    return {"known_hosts": look_up, "client_factory": Client}


def _for_paramiko(host: str, port: int | None) -> dict[str, Any]:
    import paramiko

    entries = list(_entries_for(host, port))
    kinds = {entry.kind for entry in entries if not entry.marker}
    kinds |= {"rsa-sha2-512", "rsa-sha2-256"} if "ssh-rsa" in kinds else set()

    class Transport(paramiko.Transport):
        def start_client(self, *arguments: Any, **options: Any) -> None:
            # A server has keys of several kinds, and has to be asked for one that is known.
            security = self.get_security_options()
            security.key_types = sorted(security.key_types, key=lambda kind: kind not in kinds)
            super().start_client(*arguments, **options)
            shown = self.get_remote_server_key().get_base64()
            markers = {entry.marker for entry in entries if entry.key == shown}
            if _REVOKED in markers or (_name_a_host(entries) and "" not in markers):
                self.close()
                has_authority = any(entry.marker == _AUTHORITY for entry in entries)
                hint = "; to check a certificate, pip install sshfs" if has_authority else ""
                raise paramiko.SSHException(f"Host key is not trusted{hint}")

    return {"transport_factory": Transport}


def _name_a_host(entries: list[_Entry]) -> bool:
    return any(entry.marker != _REVOKED for entry in entries)


def _entries_for(host: str, port: int | None) -> Iterator[_Entry]:
    """paramiko's own reader knows no patterns or markers, and asyncssh's gives up at a line that ssh passes over."""
    name = host.lower() if port in (None, 22) else f"[{host.lower()}]:{port}"
    for path in filter(os.path.isfile, map(os.path.expanduser, _FILES)):
        with open(path, errors="replace") as file:
            for words in map(str.split, file):
                marker = words.pop(0) if words and words[0] in (_AUTHORITY, _REVOKED) else ""
                if len(words) >= 3 and not words[0].startswith("#") and _matches(name, words[0]):
                    yield _Entry(marker, words[1], words[2])


def _matches(name: str, patterns: str) -> bool:
    if patterns.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(base64.b64decode, patterns.split("|")[2:])
            return hmac.digest(salt, name.encode(), "sha1") == digest
    found = [each for each in patterns.lower().split(",") if fnmatchcase(name, each.lstrip("!").replace("[", "[[]"))]
    return bool(found) and not any(each.startswith("!") for each in found)

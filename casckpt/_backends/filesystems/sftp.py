"""An SSH server through sshfs. It has to show a key that `known_hosts` has for it, before any login."""

import os

from casckpt._backends import failures
from casckpt._backends.filesystems.renaming import RenamingBackend
from casckpt._base.errors import AccessError, CasckptError, UsageError

_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")


class UntrustedHostError(UsageError, AccessError):
    """The server could be another machine than the user means. A run is refused at its start."""


class SftpBackend(RenamingBackend):
    """Adds to `RenamingBackend` the check of the host's key, which sshfs by itself leaves out."""

    def _default_settings(self) -> dict[str, object]:
        # An empty list trusts no host. Only None would trust all.
        return {"known_hosts": [path for path in map(os.path.expanduser, _KNOWN_HOSTS) if os.path.isfile(path)]}

    def _translate_login(self, error: Exception) -> CasckptError:
        detail = failures.one_line(error)
        if "known hosts" in detail:
            return UntrustedHostError(f"cannot check {self.url} ({detail}); remove that line from known_hosts")
        if "host key" in detail.lower():
            return UntrustedHostError(
                f"{self.url} showed no key that known_hosts has for it, so it could be any machine ({detail}); log in "
                "once with ssh, or add to ~/.ssh/known_hosts what `ssh-keygen -F HOST` (or '[HOST]:PORT') prints on a "
                "machine that has. If its admin confirms a new key, first remove the old one with `ssh-keygen -R HOST`"
            )
        return super()._translate_login(error)

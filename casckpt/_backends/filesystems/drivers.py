"""Finds fsspec's driver for a URL, and the way in which that can store a file whole or not at all."""

from importlib import import_module
from typing import Any

from casckpt._backends.base import Backend
from casckpt._base.errors import UsageError

SSH_SCHEMES = ("sftp", "ssh")
_PACKAGES = {
    **dict.fromkeys(SSH_SCHEMES, "sshfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("hdfs", "arrow_hdfs"), "pyarrow"),
    "smb": "smbprotocol",
    "webhdfs": "requests",
}
_OBJECT_STORES = ("fsspec.implementations.memory", "gcsfs", "ocifs", "ossfs", "s3fs", "tosfs")
"""The modules of drivers for services that show an object only once all of it has arrived."""


def open_file_system(url: str, address: str, scheme: str) -> Backend | None:
    """Returns the backend for a URL, or None if fsspec knows no such scheme. `address` is the URL without its query."""
    if not (driver := _find_driver(url, scheme)):
        return None
    from casckpt._backends.filesystems.object_stores import AzureBackend, ObjectStoreBackend
    from casckpt._backends.filesystems.renaming import RenamingBackend
    from casckpt._backends.filesystems.sftp import SftpBackend

    if _comes_from(driver, "adlfs") and address.endswith("://"):
        raise UsageError(f"{url} names no container; write {scheme}://CONTAINER/PREFIX")
    try:
        if _comes_from(driver, "sshfs"):
            return SftpBackend(url, address, driver)
        if _comes_from(driver, "adlfs"):
            return AzureBackend(url, address, driver)
        if driver.mv.__module__ != "fsspec.spec" or hasattr(driver, "_mv"):  # fsspec's own `mv` copies and deletes.
            return RenamingBackend(url, address, driver)
        if _comes_from(driver, *_OBJECT_STORES):
            return ObjectStoreBackend(url, address, driver)
    except ValueError as error:
        raise UsageError(f"{url} is not a valid {scheme}:// URL ({error}); check its host and port") from None
    raise UsageError(
        f"{url} cannot keep checkpoints safe, as its driver, {driver.__name__}, neither renames files nor is known to "
        "store one whole or not at all; use another kind of place, or copy a store from there to a folder"
    )


def _find_driver(url: str, scheme: str) -> Any:
    package = _PACKAGES.get(scheme, "")
    try:
        import fsspec
    except ImportError:
        raise UsageError(f"{url} needs fsspec and its driver; run pip install fsspec {package}".strip()) from None
    try:
        if scheme in SSH_SCHEMES:  # fsspec's own driver takes any host's key, and cannot sync a file.
            return import_module("sshfs").SSHFileSystem
        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        if not package:
            return None
    except ImportError as error:
        # A module's name is taken for its package's only where fsspec's own advice has it too.
        module = str(getattr(error.__cause__, "name", "")).partition(".")[0]
        if not (package := package or (module if module in str(error) else "")):
            raise UsageError(f"{url} needs a driver; pip install it: {error}") from error
    raise UsageError(f"{url} needs a driver; run pip install {package}")


def _comes_from(driver: Any, *modules: str) -> bool:
    """Returns whether the driver, or a class that it extends, is defined in one of these modules or packages."""
    return any(f"{kind.__module__}.".startswith(f"{module}.") for kind in driver.__mro__ for module in modules)

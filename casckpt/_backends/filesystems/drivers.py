"""Finds fsspec's driver for a URL, and the way in which that can store a file whole or not at all."""

from typing import Any

from casckpt._backends.base import Backend
from casckpt._base.errors import UsageError

_PACKAGES = {"az": "adlfs", "abfs": "adlfs", "abfss": "adlfs", "sftp": "sshfs", "ssh": "sshfs"}
_PACKAGES |= {"smb": "smbprotocol", "hdfs": "pyarrow", "arrow_hdfs": "pyarrow", "webhdfs": "requests"}
_OBJECT_STORES = ("adlfs", "fsspec.implementations.memory", "gcsfs", "ocifs", "ossfs", "s3fs", "tosfs")
"""The modules of drivers for services that show an object only once all of it has arrived."""


def open_file_system(url: str, address: str, scheme: str) -> Backend | None:
    """None if fsspec knows no such scheme. `address` is the URL without its query."""
    if not (driver := _driver(url, scheme)):
        return None
    from casckpt._backends.filesystems.object_stores import AzureBackend, ObjectStoreBackend
    from casckpt._backends.filesystems.renaming import RenamingBackend

    family = {
        name for name in _OBJECT_STORES for kind in driver.__mro__ if f"{kind.__module__}.".startswith(f"{name}.")
    }
    if "adlfs" in family and address.endswith("://"):
        raise UsageError(f"{url} names no container; write {scheme}://CONTAINER/PREFIX")
    try:
        if _renames(driver) and "adlfs" not in family:
            return RenamingBackend(url, address, driver)
        if family:
            return (AzureBackend if "adlfs" in family else ObjectStoreBackend)(url, address, driver)
    except ValueError as error:
        raise UsageError(f"{url} is not a valid {scheme}:// URL ({error}); check its host and port") from None
    raise UsageError(
        f"{url} cannot keep checkpoints safe, as its driver, {driver.__name__}, neither renames files nor is known to "
        "store one whole or not at all; use another kind of place, or copy a store from there to a folder"
    )


def _driver(url: str, scheme: str) -> Any:
    package = _PACKAGES.get(scheme, "")
    try:
        import fsspec
    except ImportError:
        raise UsageError(f"{url} needs fsspec and its driver; run pip install fsspec {package}".strip()) from None
    try:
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


def _renames(driver: Any) -> bool:
    """fsspec's own `mv` copies and deletes, so a kill can leave half a file."""
    return driver.mv.__module__ != "fsspec.spec" or hasattr(driver, "_mv")

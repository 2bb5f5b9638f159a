"""Files on disk to and from the `File`s of a checkpoint."""

from casckpt._files.restoring import restore
from casckpt._files.scanning import Scan, scan

__all__ = ["Scan", "restore", "scan"]

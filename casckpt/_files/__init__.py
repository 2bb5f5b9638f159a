"""Turns files on disk into the `File`s of a step, and back."""

from casckpt._files.restoring import restore
from casckpt._files.scanning import Scan, scan

__all__ = ["Scan", "restore", "scan"]

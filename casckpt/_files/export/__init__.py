"""Writes a step's tensors as plain files, which load without casckpt."""

from casckpt._files.export.jobs import Exported
from casckpt._files.export.model import ExportOptions, ExportSource

__all__ = ["ExportOptions", "ExportSource", "Exported"]

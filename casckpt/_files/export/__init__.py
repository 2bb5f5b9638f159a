"""A checkpoint's tensors as plain files, which load without casckpt."""

from casckpt._files.export.exporter import export
from casckpt._files.export.jobs import Exported, ExportOptions, ExportSource

__all__ = ["ExportOptions", "ExportSource", "Exported", "export"]

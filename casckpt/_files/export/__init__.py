"""A checkpoint's tensors as plain files, which load without casckpt."""

from casckpt._files.export.exporter import export
from casckpt._files.export.jobs import Choice, Exported, Source

__all__ = ["Choice", "Exported", "Source", "export"]

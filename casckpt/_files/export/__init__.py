"""A checkpoint's tensors as plain files, which load without casckpt."""

from casckpt._files.export.exporter import Exported, export

__all__ = ["Exported", "export"]

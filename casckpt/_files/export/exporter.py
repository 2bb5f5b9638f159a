"""Writes an export to a folder or a URL."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from casckpt._backends import retry
from casckpt._backends.base import Backend
from casckpt._files.export import torch_file
from casckpt._files.export.jobs import Export, Exported, SaveWithTorch, plan_export
from casckpt._files.export.model import ExportOptions, ExportSource
from casckpt._files.output import already_there, check_names, staged, writing
from casckpt._files.paths import PathLike


def _upload(job: Export, backend: Backend) -> None:
    """Uploads the files. Each passes through the temporary folder, one at a time."""
    with tempfile.TemporaryDirectory(prefix="casckpt-") as scratch, writing(scratch):
        for name in job.write(Path(scratch)):
            retry.retrying(partial(backend.upload_file, name, Path(scratch, name)), backend.retry_delays)
            Path(scratch, name).unlink()


def _write_folder(job: Export, out: PathLike, overwrite: bool) -> None:
    with staged(out, job.result.files, overwrite=overwrite) as staging:
        for _ in job.write(staging):
            pass


def _export_to_url(job: Export, backend: Backend, overwrite: bool) -> None:
    retrying = partial(retry.retrying, delays=backend.retry_delays)

    def exists(name: str) -> bool:
        return bool(retrying(partial(backend.has_file, name)))

    def send() -> None:
        with backend.transaction("Export weights with casckpt"):
            _upload(job, backend)

    check_names(job.result.files)
    retrying(backend.create)
    job.refuse_rival(exists, backend.url)
    for name in job.result.files:
        if not overwrite and exists(name):
            raise already_there(f"{backend.url}/{name}")
    if not backend.has_transactions:  # There each file takes effect at once.
        job.check_range()
    # Each upload has its own retries. A backend with commits can still fail at the end, so there all is repeated.
    retry.retrying(send, backend.retry_delays if backend.has_transactions else ())


def export(
    sources: Sequence[ExportSource], *, out: Backend, choice: ExportOptions, save: SaveWithTorch, overwrite: bool
) -> Exported:
    """Writes an export to `out`. With several sources, the floats are their means, and all else is the first one's."""
    folder, name = out.folder, ""
    if folder and choice.format == "torch" and folder.endswith(torch_file.SUFFIXES) and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
    job = plan_export(sources, choice, save, name)
    if folder:
        job.refuse_rival(lambda name: os.path.lexists(os.path.join(folder, name)), folder)
        _write_folder(job, folder, overwrite)
    else:
        _export_to_url(job, out, overwrite)
    return job.result

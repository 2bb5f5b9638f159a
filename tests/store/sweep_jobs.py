"""Scripts for test_forks_and_removals.py. Each runs in a process of its own."""

import os
import runpy
import sys
from pathlib import Path


def example(script, argv, environment):
    os.environ.update(environment)
    sys.argv = [script, *argv]
    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / script), run_name="__main__")


def fork_with_lightning(name, ref, source, epochs):
    """Returns the learning rate of each step that it made."""
    import torch
    from lightning import pytorch as pl

    from casckpt.integrations.lightning import CasckptIO
    from tests.integrations.lightning_jobs import SCORES, Model

    model = Model(None, None, None, None, shape=(64, 256))
    model.rate, model.nan_at, model.rates, model.scores = 3e-2, None, {}, SCORES
    io, data = CasckptIO("ckpt", name), torch.utils.data.DataLoader(torch.randn(16, 64), batch_size=4)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    last = pl.callbacks.ModelCheckpoint("forked", filename="last", enable_version_counter=False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, plugins=[io], callbacks=[last], **quiet)
    trainer.fit(model, data, data, ckpt_path=io.resume("forked") or io.resume("forked", ref, source=source))
    return model.rates
